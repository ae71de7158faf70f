"""The shell around `replication`, for a shard that has several replicas."""
