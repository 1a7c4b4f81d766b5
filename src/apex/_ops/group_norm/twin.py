"""Group norm and instance norm in PyTorch operators. TorchScript compiles this file's functions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """For any rank, and also under vmap, where `is_contiguous` takes no memory format."""
    return not x.is_contiguous() and _move_channels_last(x).is_contiguous()


def in_layout(x: Tensor, channels_last: bool) -> Tensor:
    return _move_channels_back(_move_channels_last(x).contiguous()) if channels_last else x.contiguous()


def group_norm_torch(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool, in_order: bool = False
) -> Tensor:
    """`in_order` spares a 4-D or 5-D channels-last `x` its transposes, which only the CPU's operator can do without."""
    channels_last = is_channels_last(x)
    # PyTorch's operator keeps 16-bit statistics for 16-bit input.
    dtype = torch.promote_types(x.dtype, torch.float32)
    # Its backward needs a weight beside a bias, and on a DTensor.
    gain = x.new_ones([x.shape[1]], dtype=dtype) if weight is None else weight.to(dtype)
    shift = _cast(bias, dtype)
    if not torch.jit.is_tracing() and x.numel() == 0:  # without positions its dweight is NaN; without samples, 0
        y = torch.group_norm(x.reshape(0, x.shape[1], 1).to(dtype), groups, gain, shift, eps).reshape(x.shape)
    elif in_order:  # there its backward crashes when asked for the parameters' gradients alone, so they stay outside
        y = _move_channels_last(torch.group_norm(_centred(x.to(dtype), groups), groups, None, None, eps))
        y = _move_channels_back(y * gain if shift is None else torch.addcmul(shift, y, gain))
    else:
        values = _with_gradient_in_layout(x, channels_last).contiguous().to(dtype)
        y = torch.group_norm(values, groups, gain, shift, eps)
    return in_layout((F.silu(y) if silu else y).to(x.dtype), channels_last)


def instance_norm_torch(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    channels_last = is_channels_last(x)
    values = _with_gradient_in_layout(x, channels_last)
    if not use_input_stats:  # the same maths, without a change of layout
        return in_layout(F.batch_norm(values, running_mean, running_var, weight, bias, False, 0.0, eps), channels_last)
    dtype = torch.promote_types(x.dtype, torch.float32)
    values, mean, variance = values.contiguous().to(dtype), _cast(running_mean, dtype), _cast(running_var, dtype)
    y = F.instance_norm(values, mean, variance, _cast(weight, dtype), _cast(bias, dtype), True, momentum, eps)
    _copy_back(running_mean, mean)
    _copy_back(running_var, variance)
    return in_layout(y.to(x.dtype), channels_last)


def _centred(x: Tensor, groups: int) -> Tensor:
    """Changes no result, but with channels last the CPU's operator takes E[x²] − μ², which a large mean would ruin."""
    means = x.detach().mean(list(range(2, x.dim())), keepdim=True)
    by_group = means.reshape(x.shape[0], groups, -1)
    return x - by_group.mean(2, keepdim=True).expand_as(by_group).reshape(means.shape)


def _with_gradient_in_layout(x: Tensor, channels_last: bool) -> Tensor:
    """Views that change nothing, but whose backward copies the gradient into the layout of `x`."""
    return _move_channels_back(_move_channels_last(x).unsqueeze(0).select(0, 0)) if channels_last else x


# The TorchScript ONNX exporter gets `movedim` wrong.
def _move_channels_last(x: Tensor) -> Tensor:
    return x.permute([0] + list(range(2, x.dim())) + [1])  # noqa: RUF005 (TorchScript cannot unpack)


def _move_channels_back(x: Tensor) -> Tensor:
    return x.permute([0, x.dim() - 1] + list(range(1, x.dim() - 1)))  # noqa: RUF005


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def _copy_back(buffer: Tensor | None, updated: Tensor | None) -> None:
    if buffer is not None and updated is not None and buffer.dtype != updated.dtype:
        buffer.copy_(updated)
