"""psctl table: its commands, and what only they use."""
