"""Pads widths with zeros to a multiple of 8. On other widths, cuBLAS's 16-bit products take three times as long."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.dense.stack import Stack
from apex._runtime.operands import with_zeros
from apex._runtime.precision import HALF_DTYPES

Padding = tuple[int, ...]  # the zeros added to the input's width, and then to each layer's

LEAST_WORK = 2**31  # multiplications that involve a width; fewer do not repay the launches that pad it
LEAST_NEIGHBOUR = 256  # the width next to the input or the output, for their copies to be repaid


def padding_for(rows: int, stack: Stack, dtype: torch.dtype) -> Padding | None:
    """None where no width gains."""
    widths = [stack.weights[0].shape[1], *[weight.shape[0] for weight in stack.weights]]
    padding = []
    for i, width in enumerate(widths):
        neighbours = sum(widths[max(i - 1, 0) : i + 2]) - width
        is_inner = 0 < i < len(widths) - 1
        gains = rows * width * neighbours >= LEAST_WORK and (is_inner or neighbours >= LEAST_NEIGHBOUR)
        # A padded unit makes NaN of an infinite input, which a sigmoid would have made finite.
        is_safe = not (is_inner and stack.activations[i - 1] == "sigmoid")
        padding.append(-width % 8 if gains and is_safe else 0)
    return tuple(padding) if dtype in HALF_DTYPES and any(padding) else None


def padded(x: Tensor, parameters: Sequence[Any], padding: Padding) -> tuple[Tensor, list[Any]]:
    """Differentiably. The `parameters` are all weights, then all biases."""
    layers = len(padding) - 1
    weights = [with_zeros(weight, *padding[i : i + 2]) for i, weight in enumerate(parameters[:layers])]
    biases = [
        None if bias is None else with_zeros(bias, extra) for bias, extra in zip(parameters[layers:], padding[1:])
    ]
    return with_zeros(x, padding[0]), weights + biases
