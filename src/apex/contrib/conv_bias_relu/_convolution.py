"""A checked channels-last convolution, and its gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._runtime.operands import check_alike, check_device, check_floating, follow_autocast
from apex._runtime.torch_private import is_plain_eager


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, stride: int) -> Tensor:
    _check(x, weight, padding, stride)
    x = channels_last(follow_autocast(x))
    bias = None if bias is None else per_channel("bias", bias, weight, x)
    return channels_last(F.conv2d(x, weight, bias, stride, padding))


def convolve_backward(x: Tensor, weight: Tensor, dy: Tensor, padding: int, stride: int) -> list[Tensor]:
    """The gradients of x, channels-last, and of the weight, laid out like it."""
    _check(x, weight, padding, stride)
    check_alike("dy", dy, x)
    sizes = [(size + 2 * padding - span) // stride + 1 for size, span in zip(x.shape[2:], weight.shape[2:])]
    if dy.shape != (shape := (len(x), len(weight), *sizes)):
        raise RuntimeError(f"dy has shape {tuple(dy.shape)}, but the output has {shape}.")
    tensors, geometry = (channels_last(dy), channels_last(x), weight), ([stride] * 2, [padding] * 2, [1, 1])
    dx, dw, _ = torch.ops.aten.convolution_backward(*tensors, None, *geometry, False, [0, 0], 1, [True, True, False])
    return [channels_last(dx), dw if dw.stride() == weight.stride() else torch.empty_like(weight).copy_(dw)]


def _check(x: Tensor, weight: Tensor, padding: int, stride: int) -> None:
    if x.dim() != 4 or weight.dim() != 4 or x.shape[1] != weight.shape[1]:
        raise RuntimeError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, but need (B, C, H, W) and (K, C, R, S)."
        )
    if stride == 0:
        raise ValueError(f"stride is 0 and padding is {padding}. Note that padding comes first.")
    check_floating("x", x)
    check_alike("weight", weight, x)


def per_channel(name: str, values: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """`values` with shape (K,) and the dtype of `like`."""
    channels = weight.shape[0]
    if values.shape != (1, channels, 1, 1) and values.shape != (channels,):
        raise RuntimeError(f"{name} has shape {tuple(values.shape)}, but needs (1, {channels}, 1, 1) or ({channels},).")
    check_device(name, values, like)
    return values.reshape(channels).to(like.dtype)


def channels_last(x: Tensor) -> Tensor:
    if is_plain_eager():
        return x.contiguous(memory_format=torch.channels_last)
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # vmap knows no memory formats
