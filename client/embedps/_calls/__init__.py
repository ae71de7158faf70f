"""A call from its arguments to one request per shard, and back."""
