"""Changing the numbers of shards and replicas while calls go on. docs/scaling.md has the steps."""
