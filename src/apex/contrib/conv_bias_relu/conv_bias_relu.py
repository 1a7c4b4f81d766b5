"""Functions of x (B, C, H, W) and weight (K, C, R, S). All follow autocast, and return channels-last tensors.

`bias` and `scale` have shape (1, K, 1, 1) or (K,). Note that `padding` comes before `stride`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._runtime.operands import check_alike, check_device, check_floating, follow_autocast
from apex._runtime.precision import autocast_off
from apex._runtime.torch_private import is_plain_eager

__all__ = ["ConvBias", "ConvBiasMaskReLU", "ConvBiasReLU", "ConvFrozenScaleBiasReLU"]


def ConvBias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """conv + bias."""
    return _convolve(x, weight, bias, padding, stride)


def ConvBiasReLU(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """relu(conv + bias)."""
    return _convolve(x, weight, bias, padding, stride).relu_()


def ConvBiasMaskReLU(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int) -> Tensor:
    """relu((conv + bias)·mask), where `mask` has the output's shape, and 1 or True keeps an element."""
    check_device("mask", mask, x)
    y = _convolve(x, weight, bias, padding, stride)
    if mask.shape != y.shape:
        raise RuntimeError(f"mask has shape {tuple(mask.shape)}, but the output has {tuple(y.shape)}.")
    return _channels_last(y * (mask.detach().to(y.dtype) if mask.is_floating_point() else mask)).relu_()


def ConvFrozenScaleBiasReLU(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int
) -> Tensor:
    """relu(conv·scale + bias), as for a frozen batch norm: `scale` and `bias` get no gradient."""
    y = _convolve(x, weight, None, padding, stride)
    scale = _per_channel("scale", scale.detach(), weight, y)[:, None, None]
    bias = _per_channel("bias", bias.detach(), weight, y)[:, None, None]
    with autocast_off(y):
        return _channels_last(torch.addcmul(bias, y, scale)).relu_()


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, stride: int) -> Tensor:
    if x.dim() != 4 or weight.dim() != 4 or x.shape[1] != weight.shape[1]:
        raise RuntimeError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, but need (B, C, H, W) and (K, C, R, S)."
        )
    if stride == 0:
        raise ValueError(f"stride is 0 and padding is {padding}. Note that padding comes first.")
    check_floating("x", x)
    check_alike("weight", weight, x)
    x = _channels_last(follow_autocast(x))
    bias = None if bias is None else _per_channel("bias", bias, weight, x)
    return _channels_last(F.conv2d(x, weight, bias, stride, padding))


def _per_channel(name: str, values: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """`values` with shape (K,) and the dtype of `like`."""
    channels = weight.shape[0]
    if values.shape != (1, channels, 1, 1) and values.shape != (channels,):
        raise RuntimeError(f"{name} has shape {tuple(values.shape)}, but needs (1, {channels}, 1, 1) or ({channels},).")
    check_device(name, values, like)
    return values.reshape(channels).to(like.dtype)


def _channels_last(x: Tensor) -> Tensor:
    if is_plain_eager():
        return x.contiguous(memory_format=torch.channels_last)
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # vmap knows no memory formats
