"""Client, Table and Features, and what they return."""
