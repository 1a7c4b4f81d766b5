"""The checks and the choice of path for one kind of call, made once and remembered."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.batch_norm import passes
from apex._ops.batch_norm.checks import check_input, check_per_channel, one_value_error
from apex._ops.batch_norm.twin import needs_no_cast
from apex._runtime.gate import kernels, use_kernel
from apex._runtime.signatures import remembered

# Below this many elements, PyTorch's operator has finished before Python could have launched ours.
SMALL = 2**22

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Settings(NamedTuple):
    from_batch: bool  # as opposed to the running statistics
    is_shared: bool  # with other ranks
    momentum: float | None
    axis: int  # of the channels: 1 or -1
    eps: float
    relu: bool


class Route(NamedTuple):
    settings: Settings
    layout: torch.memory_format
    on_kernel: bool
    is_eager: bool


def layout_of(x: Tensor, axis: int) -> torch.memory_format:
    """The layout in which `x` is read and the output is written."""
    if axis == 1 and not x.is_contiguous() and x.stride(1) == 1:
        return _CHANNELS_LAST.get(x.dim(), torch.contiguous_format)
    return torch.contiguous_format


def run(name: str, on_kernel: bool, *arguments: Any) -> Any:
    """One of `passes`, or the kernels' function of that name."""
    module = (
        kernels("channel_norm.batch_backward" if "gradient" in name else "channel_norm.batch_forward")
        if on_kernel
        else passes
    )
    return getattr(module, name)(*arguments)


def check(tensors: tuple[Any, ...], settings: Settings) -> None:
    x, z, weight, bias, running_mean, running_var, _ = tensors
    check_input(x, z=z)
    check_per_channel(x, settings.axis, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must both be tensors, or both be None.")
    if settings.from_batch and not settings.is_shared and 0 < x.numel() == x.shape[settings.axis]:
        raise one_value_error(x)


@remembered
def route_for(options: tuple[Any, ...], _backend: str, *tensors: Any) -> Route:
    """For plain tensors in eager code: x, z, the weight, the bias and the three buffers. `options` are `Settings`."""
    settings = Settings(*options)
    check(tensors, settings)
    x, z = tensors[:2]
    vectors = [vector for vector in tensors[2:6] if vector is not None]
    is_just_pytorchs = (
        not (settings.is_shared or settings.relu or z is not None or settings.momentum is None)
        and needs_no_cast(x, settings.axis, settings.from_batch)
        and len(vectors) == 4
        and all(vector.dtype is torch.float32 for vector in vectors)
    )
    on_kernel = (
        x.shape[settings.axis] > 0
        and all(vector.is_contiguous() for vector in vectors)
        and use_kernel(*tensors, small=is_just_pytorchs and x.numel() < SMALL)
    )
    return Route(settings, layout_of(x, settings.axis), on_kernel, is_eager=True)
