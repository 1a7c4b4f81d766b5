"""What `optimize` does to the weights' precision and to the optimizer."""
