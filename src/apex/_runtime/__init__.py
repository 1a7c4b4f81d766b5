"""How any operation runs: the choice of path, what is remembered of a call, and PyTorch's private names."""
