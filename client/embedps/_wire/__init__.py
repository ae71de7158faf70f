"""What client and server agree on beyond the .proto files: records as bytes, statuses, channels."""
