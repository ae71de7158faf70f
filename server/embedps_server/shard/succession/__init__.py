"""A shard as the source of new shards, and as the heir of old ones."""
