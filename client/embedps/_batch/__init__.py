"""A batch of ids on its way to the shards, and its rows on their way back."""
