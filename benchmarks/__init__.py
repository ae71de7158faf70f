"""Benchmarks, run as `python -m benchmarks`. Every module beside this one is a suite."""
