"""Each call for rows: from checked arguments to one request per shard, and back."""
