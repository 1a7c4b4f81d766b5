"""Numeric self-checks. Each module here has `CHECKS`, which maps a family of operations to a function.

The function runs the family on a device, on small float32 input, and returns pairs: ours, and plain PyTorch's.
A module may also name, in `PYTORCH_ONLY`, families that have no kernel of their own.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Pairs = list[tuple[Tensor, Tensor]]


def both_ways(ours: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor) -> Pairs:
    """The two outputs, and the two gradients of each input."""
    leaves = [tensor.requires_grad_() for tensor in inputs]
    got, wanted = ours(*leaves), plain(*leaves)
    grad = torch.randn_like(wanted)
    return [(got, wanted), *zip(torch.autograd.grad(got, leaves, grad), torch.autograd.grad(wanted, leaves, grad))]
