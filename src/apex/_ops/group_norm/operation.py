"""Group norm as an operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.group_norm.twin import group_norm_torch, in_layout, is_channels_last
from apex._runtime.autograd import gradients_through, materialise_gradient
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.operation import Operation, Results
from apex._runtime.torch_private import is_plain_eager

# Below this many elements, PyTorch's operator has finished before Python could have launched ours, unless the twin
# has to add casts or layout copies to it.
SMALL = 2**21


class GroupNorm(Operation):
    """From (x, weight, bias, groups, eps, silu, with_moments): y, then each group's mean and variance."""

    name, tensors, differentiable = "group_norm", 3, 3
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        weight, bias = x[0].unflatten(0, (2, -1)).unbind()
        return x.unflatten(1, (2, -1)).mT, weight, bias, 2, 1e-5, True, False

    def check(
        self, x: Tensor, weight: Any, bias: Any, groups: int, eps: float, silu: bool, with_moments: bool
    ) -> tuple[Any, ...]:
        if torch.jit.is_tracing():  # sizes are tensors there, and the operator checks them anyway
            return groups, False, eps, silu, with_moments
        check(x, groups, weight, bias)
        return int(groups), is_channels_last(x), float(eps), bool(silu), with_moments

    def is_small(self, *arguments: Any) -> bool:
        x = arguments[0]
        return x.numel() < SMALL and x.dtype is torch.float32 and x.is_contiguous()

    def exposes_last(self, *options: Any) -> bool:
        return options[-1]

    def twin(self, x: Tensor, weight: Any, bias: Any, groups: int, channels_last: bool, *others: Any) -> Tensor:
        eps, silu, _ = others
        if not (is_plain_eager() and type(x) in PLAIN_TYPES):
            return group_norm_torch(x, groups, weight, bias, eps, silu)
        in_order = x.is_cpu and x.dim() in (4, 5) and channels_last
        y = group_norm_torch(x, groups, weight, bias, eps, silu, in_order)
        if not silu:  # whose backward makes a new tensor anyway
            materialise_gradient(y)
        return y

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        groups: int,
        channels_last: bool,
        eps: float,
        silu: bool,
        with_moments: bool,
    ) -> Results:
        import apex._kernels.channel_norm.group_forward as kernels

        inputs = _dense(x, weight, bias, channels_last)
        return kernels.forward(*inputs, groups, channels_last, eps, silu)

    def forward_shapes(self, x: Tensor, weight: Any, bias: Any, groups: int, channels_last: bool, *_: Any) -> Results:
        return _empty(x, channels_last), x.new_empty((x.shape[0], groups, 2), dtype=torch.float32)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        moments: Tensor,
        groups: int,
        channels_last: bool,
        eps: float,
        silu: bool,
        with_moments: bool,
        wanted: Sequence[bool],
    ) -> Results:
        import apex._kernels.channel_norm.group_backward as kernels

        x, weight, bias = _dense(x, weight, bias, channels_last)
        dy = dy if dy.stride() == x.stride() else in_layout(dy, channels_last)
        return kernels.backward(dy, x, weight, bias, moments, groups, channels_last, eps, silu, wanted)

    def backward_shapes(self, dy: Tensor, x: Tensor, weight: Any, bias: Any, *others: Any) -> Results:
        _, _, channels_last, *_, wanted = others
        found = [_empty(x, channels_last), *[None if p is None else p.new_empty(p.shape) for p in (weight, bias)]]
        return [gradient if is_wanted else None for gradient, is_wanted in zip(found, wanted)]

    def backward_twin(self, dy: Tensor, x: Tensor, weight: Any, bias: Any, *others: Any) -> Results:
        _, groups, _, eps, silu, _ = others
        return gradients_through(lambda x, w, b: group_norm_torch(x, groups, w, b, eps, silu), (x, weight, bias), dy)


GROUP_NORM = GroupNorm()


def check(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None) -> None:
    if x.dim() < 2 or not x.is_floating_point():
        raise RuntimeError(
            f"input has shape {tuple(x.shape)} and dtype {x.dtype}, but must be floating-point (batch, channels, ...)."
        )
    if groups < 1 or x.shape[1] % groups:
        raise RuntimeError(f"input has {x.shape[1]} channels, which cannot be divided into {groups} groups.")
    check_per_channel(x, weight=weight, bias=bias)


def check_per_channel(x: Tensor, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != (x.shape[1],):
            raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but the input has {x.shape[1]} channels.")


def _dense(x: Tensor, weight: Any, bias: Any, channels_last: bool) -> tuple[Tensor, Any, Any]:
    """A hook that offloads a saved x may hand it back contiguous."""
    if not channels_last:
        x = x.contiguous()
    elif x.stride(1) != 1:
        x = in_layout(x, True)
    return x, None if weight is None else weight.contiguous(), None if bias is None else bias.contiguous()


def _empty(x: Tensor, channels_last: bool) -> Tensor:
    return torch.empty_like(in_layout(x, channels_last))
