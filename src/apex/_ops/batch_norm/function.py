"""Batch norm's choice of path, its communication and its autograd."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.batch_norm import passes
from apex._ops.batch_norm.checks import one_value_error
from apex._ops.batch_norm.ranks import gathered, has_arrived, summed
from apex._ops.batch_norm.route import Route, Settings, check, route_for, run
from apex._ops.batch_norm.twin import batch_norm_torch
from apex._runtime.autograd import fresh, use_backward_kernel
from apex._runtime.gate import PLAIN_TYPES, backend
from apex._runtime.torch_private import bare_apply, is_plain_eager, materialised

_PLAIN = frozenset((*PLAIN_TYPES, type(None)))
_NO_BUFFERS = (None, None, None, None)


def batch_norm(
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    from_batch: bool,
    momentum: float | None,
    eps: float,
    channel_last: bool,
    relu: bool,
    group: Any,
) -> Tensor:
    """The differentiable norm of `x`, plus `z`, through a ReLU if `relu`.

    With `from_batch`, the statistics are those of the batch on all ranks of `group` (None: this process), and the
    buffers that are given are updated. A `momentum` of None is 1 / `batches`. Otherwise the buffers are the statistics.
    """
    if not from_batch:
        batches, group = None, None
    momentum = float(momentum) if momentum is not None else None if batches is not None else 0.0
    axis, eps = -1 if channel_last else 1, float(eps)
    tensors = (x, z, weight, bias, running_mean, running_var, batches)
    options = (from_batch, group is not None, momentum, axis, eps, bool(relu))
    running = (running_mean, running_var, batches, momentum)
    if is_plain_eager() and _PLAIN.issuperset(map(type, tensors)):
        route, apply = route_for(options, backend(), *tensors), _bare_apply
        if not route.on_kernel:
            x, weight, bias = materialised(x), *[None if p is None else materialised(p) for p in (weight, bias)]
        x = x.contiguous(memory_format=route.layout)
    else:
        route, apply = Route(Settings(*options), torch.contiguous_format, False, False), _Normalise.apply
        if not torch.jit.is_tracing():  # sizes are tensors there, and the operator checks them anyway
            check(tensors, route.settings)
    if not route.on_kernel and group is None:
        return batch_norm_torch(x, z, weight, bias, running, from_batch, axis, eps, relu)
    if z is not None:
        z = z.contiguous(memory_format=route.layout)
    if not from_batch:
        moments = _snapshot(running_mean, running_var)
    elif group is None:
        moments = run("measure", route.on_kernel, x, axis, *running)
    else:
        with torch.no_grad():
            moments = _measure_on_ranks(x, running, route, group)
    return apply(x, z, weight, bias, moments, route, group)


def _snapshot(running_mean: Any, running_var: Any) -> Tensor:
    """A copy, since training may move the buffers before the backward pass."""
    return torch.cat((running_mean.float(), running_var.float())).detach()


def _measure_on_ranks(x: Tensor, running: tuple[Any, ...], route: Route, group: Any) -> Tensor:
    axis = route.settings.axis
    rows = gathered(run("measure", route.on_kernel, x, axis, *_NO_BUFFERS), group)
    # Ranks with no value or one all raise together. Under NCCL they would have to wait for the device to know.
    if route.is_eager and x.numel() <= x.shape[axis] and has_arrived(rows, group) and rows[:, -1].sum() == 1:
        raise one_value_error(x)
    return run("pool", route.on_kernel, rows, *running)


class _Normalise(torch.autograd.Function):
    """If `moments` come from the batch, dx includes what flows through them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, z: Tensor | None, weight: Any, bias: Any, moments: Tensor, route: Route, group: Any
    ) -> Tensor:
        *_, axis, eps, relu = route.settings
        ctx.route, ctx.group = route, group
        ctx.save_for_backward(x, z if relu else None, moments, weight, bias)
        if route.on_kernel:
            return run("normalise", True, x, z, moments, weight, bias, axis, eps, relu)
        return fresh(passes.normalise(x, z, moments, weight, bias, axis, eps, relu))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, z, moments, weight, bias = ctx.saved_tensors
        route, group, needs = ctx.route, ctx.group, ctx.needs_input_grad
        from_batch, _, _, axis, eps, relu = route.settings
        on_kernel = route.on_kernel and use_backward_kernel(dy)
        if on_kernel:  # a hook on saved tensors can change their layout
            dy, x = dy.contiguous(memory_format=route.layout), x.contiguous(memory_format=route.layout)
            z = None if z is None else z.contiguous(memory_format=route.layout)
        elif from_batch and torch.is_grad_enabled():
            moments = passes.as_function_of(moments, x, axis, group)
        # Another rank may need the sums even if this one does not.
        needs_sums = from_batch and (needs[0] or group is not None)
        needs_g = z is not None and (needs[1] or (needs[0] and from_batch))
        wanted = (needs[0] and not from_batch, needs_g, needs[2], needs[3], needs_sums)
        dx, g, dweight, dbias, sums = run(
            "local_gradients", on_kernel, dy, x, z, moments, weight, bias, axis, eps, relu, wanted
        )
        if needs_g:
            dy, relu = g, False
        if needs_sums:
            sums = summed(sums, group)
            if needs[0]:
                dx = run("input_gradient", on_kernel, dy, x, moments, weight, bias, sums, axis, eps, relu)
        return dx, dy if needs[1] else None, dweight, dbias, None, None, None


_bare_apply = bare_apply(_Normalise)
