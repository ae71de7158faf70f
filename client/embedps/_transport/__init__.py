"""Reaching the coordinator and the shards: channels, retries, shared memory."""
