"""Tests of what a value holds."""

from typing import Any

from torch import Tensor

__path__: list[str] = []  # as for a package, so that importing a name that is left out says why


def is_nested(x: Any) -> bool:
    """Whether `x` is a list or a tuple."""
    return isinstance(x, (list, tuple))


def is_fp_tensor(x: Any) -> bool:
    """Whether `x` is a floating-point tensor, or lists and tuples that hold nothing else."""
    return all(map(is_fp_tensor, x)) if is_nested(x) else isinstance(x, Tensor) and x.is_floating_point()
