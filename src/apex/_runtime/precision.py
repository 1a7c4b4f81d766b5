"""Which dtype the maths is done in, and how an operation stands towards autocast."""

import contextlib

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """float32, or float64 if any of the tensors is."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast casts to on the device of `tensor`, or None if it is off there."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # the second is five times slower
    if (kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast_off(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context in which operators on the device of `tensor` keep the dtypes that they are given."""
    if autocast_dtype(tensor) is None:
        return contextlib.nullcontext()
    if torch.compiler.is_compiling():
        return torch.autocast(tensor.device.type, enabled=False)
    return _AutocastPause(tensor.device.type)


class _AutocastPause:
    """`torch.autocast(enabled=False)` in a tenth of the time."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def __enter__(self) -> None:
        torch.set_autocast_enabled(self._device_type, False)

    def __exit__(self, *exception: object) -> None:
        torch.set_autocast_enabled(self._device_type, True)
