"""From an id to its slot."""
