"""psctl up and psctl join, and the options that they share."""
