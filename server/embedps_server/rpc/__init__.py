"""What both servers need to be reached: gRPC hosting, the token, metrics."""
