"""Named checkpoints, in a folder or behind a URI."""
