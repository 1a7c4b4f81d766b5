"""What a head asks of its arguments."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from apex._ops.head.sweep import FEW_CHUNKS, Options, chunk_rows
from apex._runtime.operands import check_alike, check_device, check_floating, operand_dtype
from apex._runtime.precision import autocast_dtype

MOST_TOKENS = 2**29  # the kernels count them in 32 bits


def settle(tensors: Sequence[Any], given: Sequence[Any]) -> Options:
    """`given` has the fields of `Options` but the last. Its dtype is autocast's, or None."""
    x, weight = tensors[:2]
    scale, cap, smoothing, z_loss, with_entropy, ignored, _, group, skips = given
    if not torch.jit.is_tracing():  # sizes are tensors there, and the operators check them anyway
        _check_tensors(bool(group), *tensors)
    if getattr(scale, "requires_grad", False) or getattr(cap, "requires_grad", False):
        raise ValueError("logit_scale and soft_cap get no gradient. To learn a scale, multiply the input by it.")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing}, but must lie between 0 and 1.")
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"soft_cap is {cap}, but must be a positive number, or None for no cap.")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss is {z_loss}, but must be 0 or a positive number.")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"logit_scale is {scale}, but must be finite.")
    dtype = operand_dtype(x, autocast_dtype(x))
    is_known = not (group or torch.compiler.is_compiling() or torch.jit.is_tracing())
    has_few_chunks = is_known and tensors[3].numel() <= FEW_CHUNKS * chunk_rows(weight, dtype)
    numbers = (float(scale), float(cap or 0), float(smoothing), float(z_loss))
    return Options(*numbers, with_entropy, operator.index(ignored), dtype, group, bool(skips), has_few_chunks)


def _check_tensors(is_shard: bool, x: Any, weight: Any, bias: Any, target: Any, class_weights: Any) -> None:
    check_floating("input", x)
    if not x.dim() or weight.dim() != 2 or weight.shape[1] != x.shape[-1] or not weight.shape[0]:
        raise RuntimeError(
            f"input has shape {tuple(x.shape)} and linear_weight {tuple(weight.shape)}, but they must be "
            "(..., features) and (classes, features), with at least one class."
        )
    check_alike("linear_weight", weight, x)
    if bias is not None:
        check_alike("linear_bias", bias, x)
        if bias.shape != weight.shape[:1]:
            raise RuntimeError(f"linear_bias has shape {tuple(bias.shape)}, but there are {weight.shape[0]} classes.")
    if target.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"target has dtype {target.dtype}, but must hold class numbers as int64 or int32. "
            "For probabilities, use F.cross_entropy."
        )
    if target.shape != x.shape[:-1]:
        raise RuntimeError(f"target has shape {tuple(target.shape)}, but the input needs {tuple(x.shape[:-1])}.")
    if not torch.compiler.is_compiling() and target.numel() > MOST_TOKENS:
        raise RuntimeError(f"target has {target.numel()} tokens, but the limit is 2**29. Split the batch.")
    check_device("target", target, x)
    if class_weights is not None:
        check_floating("weight", class_weights)
        check_device("weight", class_weights, x)
        if class_weights.dim() != 1 or not (is_shard or class_weights.shape[0] == weight.shape[0]):
            raise RuntimeError(
                f"weight has shape {tuple(class_weights.shape)}, but there are {weight.shape[0]} classes."
            )
        if class_weights.requires_grad:
            raise RuntimeError("weight requires a gradient, but as in F.cross_entropy it gets none. Detach it.")
