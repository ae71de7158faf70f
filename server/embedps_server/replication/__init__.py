"""The rules by which a shard's replicas stay alike, with no I/O. docs/replication.md numbers them."""
