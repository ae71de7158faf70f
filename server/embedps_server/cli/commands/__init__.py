"""psctl's commands. They gather results, and leave the printing to `output`."""
