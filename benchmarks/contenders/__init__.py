"""The trainers that are timed, each loaded by name inside a worker process."""
