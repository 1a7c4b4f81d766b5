"""A helper that NeMo imports."""

from typing import Any

import torch

from apex._runtime.nested import map_nested
from apex._runtime.precision import autocast_dtype


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """The arguments, with floating tensors other than float64 cast as autocast on their device would."""
    return map_nested(_cast, args)


def _cast(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
        return value
    return value.to(autocast_dtype(value) or value.dtype)
