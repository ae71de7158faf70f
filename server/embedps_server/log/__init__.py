"""What a shard keeps in its folder: frames, the journal and snapshots."""
