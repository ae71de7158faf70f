"""The gRPC servers. They know nothing of Ray."""
