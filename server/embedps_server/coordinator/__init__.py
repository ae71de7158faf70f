"""The server that holds the catalog."""
