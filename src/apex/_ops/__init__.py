"""One function per operation: its checks, its PyTorch twin, the choice of path, and autograd."""
