"""Records as bytes: what client and shard agree on beyond the .proto files."""
