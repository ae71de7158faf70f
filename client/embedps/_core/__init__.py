"""What client and server share: errors, limits, ids, specs, placement and the kernels' primitives."""
