"""The two passes of channels-last group norm, for callers who keep the moments themselves. No autograd."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.group_norm.operation import GROUP_NORM
from apex._ops.group_norm.twin import in_layout
from apex._runtime.operands import check_device
from apex._runtime.operation import Path


@torch.no_grad()
def forward(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool) -> list[Tensor]:
    """y, and each group's mean and variance in one float32 vector."""
    y, *found = GROUP_NORM.outputs((_channels_last(x), weight, bias, groups, eps, silu, True))
    if not found:  # the twin needs none, but backward may take the kernels
        by_group = x.unflatten(1, (groups, -1)).flatten(2).float()
        mean = by_group.mean(2, keepdim=True)
        found = [torch.cat((mean, (by_group - mean).square_().mean(2, keepdim=True)), 2)]
    return [y.detach(), found[0].flatten()]


@torch.no_grad()
def backward(
    dy: Tensor, moments: Tensor, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool
) -> list[Any]:
    """The gradients of x, the weight and the bias."""
    x = _channels_last(x)
    route = GROUP_NORM.route((x, weight, bias, groups, eps, silu, True))
    for name, tensor, shape in ("dy", dy, x.shape), ("statistics", moments, (2 * len(x) * groups,)):
        check_device(name, tensor, x)
        if tensor.shape != shape:
            raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but this input needs {tuple(shape)}.")
    moments = moments.float().contiguous().view(len(x), groups, 2)
    arguments: Any = (dy.to(x.dtype), x, weight, bias, moments, *route.options)
    if route.path is not Path.KERNEL:
        return list(GROUP_NORM.backward_twin(*arguments))
    arguments += ((True, weight is not None, bias is not None),)
    return list(GROUP_NORM.backward(*arguments))


def _channels_last(x: Tensor) -> Tensor:
    if x.dim() != 4:
        raise RuntimeError(f"x has shape {tuple(x.shape)}, but it needs (N, C, H, W).")
    return in_layout(x, True)
