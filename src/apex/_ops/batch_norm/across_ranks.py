"""Batch norm over a group of ranks.

It takes the operation's checks and route, but no operator. The compiler keeps the collectives that it sees in the same
order on every rank, and would be free to reorder any that an operator hid.
"""

from typing import Any

import torch
from torch import Tensor

from apex._ops.batch_norm.checks import one_value_error
from apex._ops.batch_norm.course import TWINS, dense, gradients, kernels
from apex._ops.batch_norm.ranks import gathered, has_arrived
from apex._runtime.autograd import all_materialised, fresh, use_backward_kernel
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.operation import Path, Route
from apex._runtime.torch_private import bare_apply, is_plain_eager, materialised


def across_ranks(tensors: tuple[Any, ...], route: Route, group: Any) -> Tensor:
    x, z, weight, bias, *buffers = all_materialised(tensors) if route.has_lazy_zeros else tensors
    _, momentum, axis, _, _, _, channels_last = route.options
    on_kernels = route.path is Path.KERNEL
    is_eager = on_kernels or (is_plain_eager() and type(x) in PLAIN_TYPES)
    if is_eager:
        x, z = dense(x, channels_last), dense(z, channels_last)
    passes = kernels() if on_kernels else TWINS
    with torch.no_grad():
        rows = gathered(passes.measure(x, axis, None, None, None, None), group)
        # Ranks with no value or one all raise together. Under NCCL they would have to wait for the device to know.
        if is_eager and x.numel() <= x.shape[axis] and has_arrived(rows, group) and rows[:, -1].sum() == 1:
            raise one_value_error(x)
        moments = passes.pool(rows, *buffers, momentum)
    apply = _bare_apply if is_eager else _Normalise.apply
    return apply(x, z, weight, bias, moments, on_kernels, route.options, group)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, z: Any, weight: Any, bias: Any, moments: Tensor, on_kernels: bool, options: Any, group: Any
    ) -> Tensor:
        _, _, axis, eps, relu, _, _ = options
        ctx.on_kernels, ctx.options, ctx.group = on_kernels, options, group
        ctx.save_for_backward(x, z if relu else None, weight, bias, moments)
        if on_kernels:
            return kernels().normalise(x, z, moments, weight, bias, axis, eps, relu)
        return fresh(TWINS.normalise(x, z, moments, weight, bias, axis, eps, relu))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        passes, dy = (kernels(), dy) if ctx.on_kernels and use_backward_kernel(dy) else (TWINS, materialised(dy))
        return *gradients(passes, dy, ctx.saved_tensors, ctx.options, ctx.needs_input_grad, ctx.group), *(None,) * 4


_bare_apply = bare_apply(_Normalise)
