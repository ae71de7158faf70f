"""Which row goes when a table is full."""
