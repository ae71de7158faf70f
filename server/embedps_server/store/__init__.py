"""A shard as a deterministic state machine: no I/O, clock, random generator, Ray or gRPC."""
