"""The norms as plain functions. Under autocast they return its dtype."""

from torch import Tensor

from apex._ops.row_norm import as_shape, row_norm
from apex._runtime.precision import HALF_DTYPES, compute_dtype
from apex.normalization._functions import Shape


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """Layer norm without parameters."""
    return row_norm(input, None, None, normalized_shape, eps, True, "input", memory_efficient, autocast=True)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Layer norm, in the dtype of `input`."""
    return row_norm(input, weight, bias, normalized_shape, eps, True, "input", memory_efficient, autocast=True)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Layer norm, in the dtype of `weight`."""
    return row_norm(input, weight, bias, normalized_shape, eps, True, "weight", memory_efficient, autocast=True)


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    """RMS norm without a weight."""
    return row_norm(input, None, None, normalized_shape, eps, False, "input", memory_efficient, autocast=True)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor | None, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMS norm, in the dtype of `input`; outside autocast, float32 input follows a 16-bit weight."""
    return row_norm(input, weight, None, normalized_shape, eps, False, "half weight", memory_efficient, autocast=True)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor | None, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMS norm, in the dtype of `weight`."""
    return row_norm(input, weight, None, normalized_shape, eps, False, "weight", memory_efficient, autocast=True)


def manual_rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float) -> Tensor:
    """RMS norm from ordinary operators. x̂ is float32 or wider, and is rounded to a 16-bit weight before the product."""
    x = input.to(compute_dtype(input))
    trailing = list(range(-len(as_shape(normalized_shape)), 0))
    normalised = x * ((x * x).mean(trailing, keepdim=True) + eps).rsqrt()
    if weight is None:
        return normalised
    return weight * (normalised.to(weight.dtype) if weight.dtype in HALF_DTYPES else normalised)
