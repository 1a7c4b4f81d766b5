"""What the 8-bit layers ask of their arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.float8.products import MULTIPLE
from apex._ops.weight_gradient import LARGEST_OPERAND
from apex._runtime.operands import check_alike, check_floating


def check_layers(x: Tensor, weights: Sequence[Any], biases: Sequence[Any], features: int | None) -> None:
    """Of layers that take `features` and are joined into one."""
    check_floating("input", x)
    for weight, bias in zip(weights, biases):
        if weight is None:
            continue
        check_alike("weight", weight, x)
        if bias is not None:
            check_alike("bias", bias, x)
        if torch.jit.is_tracing():  # sizes are tensors there
            continue
        check_shapes(features, weight, bias)
        if weight.shape[0] % MULTIPLE or weight.shape[1] % MULTIPLE or weight.dtype != weights[0].dtype:
            raise RuntimeError(f"joined fp8 weights need one dtype, and sizes that are multiples of {MULTIPLE}.")
        if not torch.compiler.is_compiling() and math.prod(x.shape[:-1]) * max(weight.shape) > LARGEST_OPERAND:
            raise RuntimeError(f"an fp8 layer's input and output may have {LARGEST_OPERAND} elements. Split the batch.")


def check_shapes(features: int | None, weight: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 2 or weight.shape[1] != features or not weight.numel():
        raise RuntimeError(f"weight has shape {tuple(weight.shape)}, but the input needs (outputs, {features}).")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"bias has shape {tuple(bias.shape)}, but weight has {weight.shape[0]} outputs.")
