"""The same as `scaled_masked_softmax_cuda`, which takes every shape too."""

from scaled_masked_softmax_cuda import backward, forward

__all__ = ["backward", "forward"]
