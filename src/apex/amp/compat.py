"""Helpers that once hid the differences between releases of PyTorch."""

from collections.abc import Iterable
from typing import Any

import torch

__path__: list[str] = []  # as for a package, so that importing a name that is left out says why


def filter_attrs(module: Any, attrs: Iterable[str]) -> list[str]:
    """Those of the names that `module` has, in order."""
    return [name for name in attrs if hasattr(module, name)]


def is_tensor_like(x: Any) -> bool:
    """`torch.is_tensor`."""
    return torch.is_tensor(x)


def is_floating_point(x: torch.Tensor) -> bool:
    """`torch.is_floating_point`."""
    return torch.is_floating_point(x)
