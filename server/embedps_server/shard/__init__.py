"""The server that holds rows."""
