"""What psctl prints."""
