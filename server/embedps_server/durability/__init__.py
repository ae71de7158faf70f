"""What survives: the journal, snapshots and checkpoints."""
