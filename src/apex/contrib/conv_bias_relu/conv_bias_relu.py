"""Functions of x (B, C, H, W) and weight (K, C, R, S). All follow autocast, and return channels-last tensors.

`bias` and `scale` have shape (1, K, 1, 1) or (K,). Note that `padding` comes before `stride`.
"""

import torch
from torch import Tensor

from apex._runtime.operands import check_device
from apex._runtime.precision import autocast_off
from apex.contrib.conv_bias_relu._convolution import channels_last, convolve, per_channel

__all__ = ["ConvBias", "ConvBiasMaskReLU", "ConvBiasReLU", "ConvFrozenScaleBiasReLU"]


def ConvBias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """conv + bias."""
    return convolve(x, weight, bias, padding, stride)


def ConvBiasReLU(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """relu(conv + bias)."""
    return convolve(x, weight, bias, padding, stride).relu_()


def ConvBiasMaskReLU(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int) -> Tensor:
    """relu((conv + bias)·mask), where `mask` has the output's shape, and 1 or True keeps an element."""
    check_device("mask", mask, x)
    y = convolve(x, weight, bias, padding, stride)
    if mask.shape != y.shape:
        raise RuntimeError(f"mask has shape {tuple(mask.shape)}, but the output has {tuple(y.shape)}.")
    return channels_last(y * (mask.detach().to(y.dtype) if mask.is_floating_point() else mask)).relu_()


def ConvFrozenScaleBiasReLU(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int
) -> Tensor:
    """relu(conv·scale + bias), as for a frozen batch norm: `scale` and `bias` get no gradient."""
    y = convolve(x, weight, None, padding, stride)
    scale = per_channel("scale", scale.detach(), weight, y)[:, None, None]
    bias = per_channel("bias", bias.detach(), weight, y)[:, None, None]
    with autocast_off(y):
        return channels_last(torch.addcmul(bias, y, scale)).relu_()
