"""A cluster on several machines: each runs a Ray of its own, and reports to the head over gRPC."""
