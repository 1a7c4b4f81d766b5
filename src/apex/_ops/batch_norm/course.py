"""The order of batch norm's passes and collectives, on the kernels or on their twins."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.batch_norm import passes as twins
from apex._ops.batch_norm.ranks import summed

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Passes(NamedTuple):
    measure: Callable[..., Tensor]
    pool: Callable[..., Tensor]
    normalise: Callable[..., Tensor]
    local_gradients: Callable[..., Any]
    input_gradient: Callable[..., Tensor]


TWINS = Passes(twins.measure, twins.pool, twins.normalise, twins.local_gradients, twins.input_gradient)


@functools.cache
def kernels() -> Passes:
    from apex._kernels.channel_norm.batch_backward import input_gradient, local_gradients
    from apex._kernels.channel_norm.batch_forward import measure, normalise, pool

    return Passes(measure, pool, normalise, local_gradients, input_gradient)


class Settings(NamedTuple):
    from_batch: bool  # as opposed to the running statistics
    momentum: float | None
    axis: int  # of the channels: 1 or -1
    eps: float
    relu: bool
    is_shared: bool  # with other ranks
    channels_last: bool  # in memory, though they are dimension 1


def is_channels_last(x: Tensor, axis: int) -> bool:
    return axis == 1 and x.dim() in _CHANNELS_LAST and not x.is_contiguous() and x.stride(1) == 1


def dense(tensor: Any, channels_last: bool) -> Any:
    """In the layout in which the passes read and write."""
    if tensor is None:
        return None
    return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()]) if channels_last else tensor.contiguous()


def gradients(
    passes: Passes, dy: Tensor, kept: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], group: Any = None
) -> tuple[Tensor | None, ...]:
    """Of x, z, the weight and the bias, as far as `needs` says. `kept` is those four and the moments.

    If the moments come from the batch, dx includes what flows through them.
    """
    x, z, weight, bias, moments = kept
    from_batch, _, axis, eps, relu, _, channels_last = options
    if passes is not TWINS:  # a hook on saved tensors can change their layout
        dy, x, z = dense(dy, channels_last), dense(x, channels_last), z if z is None else dense(z, channels_last)
    elif from_batch and torch.is_grad_enabled():
        moments = twins.as_function_of(moments, x, axis, group)
    # Another rank may need the sums even if this one does not.
    needs_sums = from_batch and (needs[0] or group is not None)
    needs_g = z is not None and (needs[1] or (needs[0] and from_batch))
    wanted = (needs[0] and not from_batch, needs_g, needs[2], needs[3], needs_sums)
    dx, g, dweight, dbias, sums = passes.local_gradients(dy, x, z, moments, weight, bias, axis, eps, relu, wanted)
    if needs_g:
        dy, relu = g, False
    if needs_sums:
        sums = sums if group is None else summed(sums, group)
        if needs[0]:
            dx = passes.input_gradient(dy, x, moments, weight, bias, sums, axis, eps, relu)
    return dx, dy if needs[1] else None, dweight, dbias
