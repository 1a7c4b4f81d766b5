"""The passes of `apex.contrib.conv_bias_relu`, one at a time and without autograd. Each takes a list of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._runtime.precision import autocast_off
from apex.contrib.conv_bias_relu import ConvBias, ConvBiasMaskReLU, ConvBiasReLU, ConvFrozenScaleBiasReLU
from apex.contrib.conv_bias_relu._convolution import convolve_backward, per_channel


def forward(inputs: Sequence[Tensor], padding: int, stride: int, /) -> list[Tensor]:
    """[relu(conv + bias)] from x, weight and bias."""
    x, weight, bias = inputs
    with torch.no_grad(), autocast_off(x):
        return [ConvBiasReLU(x, weight, bias.flatten(), padding, stride)]


def forward_mask(inputs: Sequence[Tensor], padding: int, stride: int, /) -> list[Tensor]:
    """[relu((conv + bias)·mask)] from x, weight, bias and mask."""
    x, weight, bias, mask = inputs
    with torch.no_grad(), autocast_off(x):
        return [ConvBiasMaskReLU(x, weight, bias.flatten(), mask, padding, stride)]


def forward_no_relu(inputs: Sequence[Tensor], padding: int, stride: int, /) -> list[Tensor]:
    """[conv + bias] from x, weight and bias."""
    x, weight, bias = inputs
    with torch.no_grad(), autocast_off(x):
        return [ConvBias(x, weight, bias.flatten(), padding, stride)]


def forward_cscale_cbias_relu(inputs: Sequence[Tensor], padding: int, stride: int, /) -> Tensor:
    """relu(conv·scale + bias), in no list, from x, weight, scale and bias."""
    x, weight, scale, bias = inputs
    with torch.no_grad(), autocast_off(x):
        return ConvFrozenScaleBiasReLU(x, weight, scale.flatten(), bias.flatten(), padding, stride)


@torch.no_grad()
def backward(inputs: Sequence[Tensor], padding: int, stride: int, /) -> list[Tensor]:
    """dx, dweight and dbias from x, weight, y and dy. It serves `forward_mask` too, if the mask is 0s and 1s."""
    x, weight, y, dy = inputs
    return backward_no_relu([x, weight, _before_relu(y, dy)], padding, stride)


@torch.no_grad()
def backward_no_relu(inputs: Sequence[Tensor], padding: int, stride: int, /) -> list[Tensor]:
    """dx, dweight and a float32 dbias of shape (1, K, 1, 1), from x, weight and dy."""
    x, weight, dy = inputs
    return [*convolve_backward(x, weight, dy, padding, stride), dy.sum((0, 2, 3), keepdim=True, dtype=torch.float32)]


@torch.no_grad()
def backward_cscale_cbias_relu(inputs: Sequence[Tensor], padding: int, stride: int, /) -> list[Tensor]:
    """dx and dweight from x, weight, scale, y and dy."""
    x, weight, scale, y, dy = inputs
    scaled = _before_relu(y, dy).mul_(per_channel("scale", scale.flatten(), weight, dy)[:, None, None])
    return convolve_backward(x, weight, scaled, padding, stride)


def _before_relu(y: Tensor, dy: Tensor) -> Tensor:
    if dy.shape != y.shape:
        raise RuntimeError(f"dy has shape {tuple(dy.shape)}, but y has {tuple(y.shape)}.")
    return torch.ops.aten.threshold_backward(dy, y, 0)
