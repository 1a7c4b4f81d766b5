"""Convolutions of one to three dimensions, plain and transposed."""

import math
from typing import Any

from apex.pyprof._calls import Call, TensorSpec
from apex.pyprof._costs.registry import Cost, aten

# For depth, height and width: the input, output, filter, padding, stride and dilation.
_LETTERS = ("D H W", "O P Q", "T R S", "pd ph pw", "Z U V", "dd dh dw")


def per_dimension(value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple) else (value,)
    return values * rank if len(values) == 1 else values


def convolution(
    x: TensorSpec,
    weight: TensorSpec,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Any = 0,
) -> Cost:
    window = weight.shape[2:]
    rank = len(window)
    n, _, *inputs = x.shape if len(x.shape) == rank + 2 else (1, *x.shape)
    strides, pads, gaps, extras = (per_dimension(v, rank) for v in (stride, padding, dilation, output_padding))
    reaches = [gap * (size - 1) + 1 - 2 * pad for size, gap, pad in zip(window, gaps, pads)]
    if transposed:
        k = weight.shape[1] * groups
        outputs = [(size - 1) * s + reach + extra for size, s, reach, extra in zip(inputs, strides, reaches, extras)]
    else:
        k = weight.shape[0]
        outputs = [(size - reach) // s + 1 for size, s, reach in zip(inputs, strides, reaches)]

    return between_shapes(x, weight, (n, k, *outputs), transposed, (pads, strides, gaps))


def between_shapes(
    x: TensorSpec, weight: TensorSpec, output: tuple[int, ...], transposed: bool, settings: tuple[Any, ...] = ()
) -> Cost:
    """`settings` are the padding, stride and dilation. They are only shown."""
    window, (n, k, *outputs) = weight.shape[2:], output
    c, *inputs = x.shape[-len(window) - 1 :]
    shown = max(len(window), 2)
    sizes = [
        dict(zip(letters.split()[-shown:], (filler, *values)[-shown:]))
        for letters, filler, values in zip(_LETTERS, (1, 1, 1, 0, 1, 1), (inputs, outputs, window, *settings))
    ]
    params = {"N": n, "C": c, **sizes[0], "K": k, **{key: size for part in sizes[1:] for key, size in part.items()}}
    flops = 2 * n * weight.numel * math.prod(inputs if transposed else outputs)
    elements = x.numel + weight.numel + math.prod(output)
    return Cost(flops, x.itemsize * elements, {**params, "g": (k if transposed else c) // weight.shape[1]}, (x.dtype,))


def times(cost: Cost, count: int) -> Cost:
    return cost._replace(flops=cost.flops * count, bytes=cost.bytes * count)


@aten("convolution _convolution", "convolution")
def _forward(call: Call) -> Cost:
    x, weight, _, stride, padding, dilation, transposed, output_padding, groups = call.args[:9]
    return convolution(x, weight, stride, padding, dilation, groups, transposed, output_padding)


@aten("convolution_backward", "convolution")
def _backward(call: Call) -> Cost:
    return times(_forward(Call(call.name, call.args[1:])), sum(call.args[10][:2]))


@aten("cudnn_convolution_relu cudnn_convolution_add_relu", "convolution")
def _fused(call: Call) -> Cost:
    return convolution(*call.args[:2], *call.args[-4:])
