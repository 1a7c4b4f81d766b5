"""Numeric self-checks. Each module here has `CHECKS`, which maps a family of operations to a function.

The function runs the family on a device, on small float32 input, and returns pairs: ours, and plain PyTorch's.
A module may also name, in `PYTORCH_ONLY`, families that have no kernel of their own.
"""
