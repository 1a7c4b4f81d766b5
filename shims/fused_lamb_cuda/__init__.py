"""LAMB's rule on given tensors."""

from amp_C import multi_tensor_lamb as lamb

__all__ = ["lamb"]
