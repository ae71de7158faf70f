"""What lies in a slot: values and optimizer state, and the kernels that change them."""
