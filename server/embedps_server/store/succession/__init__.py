"""What passes from the shards of one epoch to those of the next. docs/scaling.md has the steps."""
