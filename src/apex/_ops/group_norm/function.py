"""Group norm and instance norm: their checks, choice of path and autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.group_norm.twin import group_norm_torch, in_layout, instance_norm_torch, is_channels_last
from apex._runtime.autograd import gradients_through, use_backward_kernel
from apex._runtime.gate import backend, kernels, use_kernel
from apex._runtime.signatures import remembered
from apex._runtime.torch_private import bare_apply, is_plain_eager, materialised

# Below this many elements, PyTorch's operator has finished before Python could have launched ours, unless the twin
# has to add casts or layout copies to it.
SMALL = 2**21


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool) -> Tensor:
    """Differentiable. The output has the dtype of `x`, and its channels are last in memory if those of `x` are."""
    if is_eager := is_plain_eager():
        if (route := _route_for(x, weight, bias, groups, backend())) is not None:
            return _run_kernel(x, weight, bias, route, float(eps), silu, None)
    elif not torch.jit.is_tracing():  # sizes are tensors there, and the operator checks them anyway
        _check(x, groups, weight, bias)
    in_order = is_eager and x.is_cpu and type(x) is Tensor and x.dim() in (4, 5) and is_channels_last(x)
    return group_norm_torch(materialised(x) if is_eager else x, groups, weight, bias, eps, silu, in_order)


def instance_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.instance_norm`, except that channels that are last in memory stay last."""
    if not (
        use_input_stats
        and _takes_kernel(x, weight, bias, running_mean, running_var)
        and (positions := x.shape[2:].numel()) > 1  # for one, PyTorch has an error to raise
    ):
        return instance_norm_torch(x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    _check(x, x.shape[1], weight, bias)
    _check_per_channel(x, running_mean=running_mean, running_var=running_var)
    moments: list[Tensor] = []
    y = _run_kernel(x, weight, bias, _kernel_route(x, weight, bias, x.shape[1]), float(eps), False, moments)
    if running_mean is not None and running_var is not None:
        mean, variance = moments[0].mean(0).unbind(1)
        running_mean.copy_(running_mean.float().lerp(mean, momentum))
        running_var.copy_(running_var.float().lerp(variance * (positions / (positions - 1)), momentum))
    return y


def _check(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None) -> None:
    if x.dim() < 2 or not x.is_floating_point():
        raise RuntimeError(
            f"input has shape {tuple(x.shape)} and dtype {x.dtype}, but must be floating-point (batch, channels, ...)."
        )
    if groups < 1 or x.shape[1] % groups:
        raise RuntimeError(f"input has {x.shape[1]} channels, which cannot be divided into {groups} groups.")
    _check_per_channel(x, weight=weight, bias=bias)


def _check_per_channel(x: Tensor, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != (x.shape[1],):
            raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but the input has {x.shape[1]} channels.")


def _takes_kernel(x: Tensor, *others: Tensor | None) -> bool:
    if not is_plain_eager() or not (size := x.numel()):
        return False
    return use_kernel(x, *others, small=size < SMALL and x.dtype is torch.float32 and x.is_contiguous())


class _Route(NamedTuple):
    groups: int
    channels_last: bool
    needs_copies: bool  # of tensors with gaps


@remembered
def _route_for(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, _backend: str) -> _Route | None:
    """Checks the arguments. None stands for the twin."""
    _check(x, groups, weight, bias)
    return _kernel_route(x, weight, bias, groups) if _takes_kernel(x, weight, bias) else None


def _kernel_route(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int) -> _Route:
    channels_last = not x.is_contiguous() and is_channels_last(x)
    others = (None if channels_last else x, weight, bias)
    return _Route(int(groups), channels_last, not all(tensor is None or tensor.is_contiguous() for tensor in others))


def _run_kernel(x: Tensor, weight: Tensor | None, bias: Tensor | None, route: _Route, *options: Any) -> Tensor:
    groups, channels_last, needs_copies = route
    if needs_copies:  # made out here, where autograd sees them, so that the Function saves what the kernels read
        x = x if channels_last else x.contiguous()
        weight, bias = (None if tensor is None else tensor.contiguous() for tensor in (weight, bias))
    return _apply(x, weight, bias, (groups, channels_last, *options))


class _GroupNorm(torch.autograd.Function):
    """The last option is None, or a list that receives the groups' moments."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
        *ctx.options, found = options
        y, moments = kernels("channel_norm.group_forward").forward(x, weight, bias, *ctx.options)
        ctx.save_for_backward(x, weight, bias, moments)
        if found is not None:
            found.append(moments)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias, moments = ctx.saved_tensors
        groups, channels_last, eps, silu = ctx.options
        if not use_backward_kernel(dy):
            found = gradients_through(
                lambda x, w, b: group_norm_torch(x, groups, w, b, eps, silu), (x, weight, bias), dy
            )
            return *found, None
        if not channels_last:
            dy, x = dy.contiguous(), x.contiguous()
        elif dy.stride() != x.stride() or x.stride(1) != 1:  # a hook that offloads x may hand it back contiguous
            dy, x = in_layout(dy, True), in_layout(x, True)
        backward = kernels("channel_norm.group_backward").backward
        return *backward(dy, x, weight, bias, moments, *ctx.options, ctx.needs_input_grad), None


_apply = bare_apply(_GroupNorm)
