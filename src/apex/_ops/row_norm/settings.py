"""Checks a norm's arguments, and works out its dtypes once for every path."""

import numbers
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from apex._runtime.precision import HALF_DTYPES, autocast_dtype, compute_dtype

# Whose dtype the output has. "half weight" is the input's, except that float32 input follows a 16-bit weight.
Output = Literal["input", "weight", "half weight"]


class Settings(NamedTuple):
    shape: tuple[int, ...]
    eps: float
    centred: bool  # layer norm; otherwise RMS norm
    one_plus: bool  # the gain is 1 + weight
    memory_efficient: bool  # backward starts from the output
    input_dtype: torch.dtype
    output_dtype: torch.dtype


def least_gain(eps: float) -> float:
    """The smallest magnitude by which the output is divided to recover x̂."""
    return max(eps, 1e-30)


def settle(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float | None,
    centred: bool,
    output: Output = "input",
    memory_efficient: bool = False,
    one_plus: bool = False,
    autocast: bool = False,
) -> Settings:
    shape = as_shape(normalized_shape)
    if not torch.jit.is_tracing():  # sizes are tensors there, and the operator checks them anyway
        _check_shapes(x, weight, bias, shape)
    if not x.is_floating_point():
        raise RuntimeError(f"input has dtype {x.dtype}, but a norm needs floating-point input.")
    if eps is None:
        if centred:
            raise TypeError("eps is None, which only an RMS norm takes. Give a layer norm a number, such as 1e-5.")
        eps = torch.finfo(compute_dtype(x)).eps  # as in torch.nn.RMSNorm
    dtype = x.dtype
    if weight is not None and output == "weight":
        dtype = weight.dtype
    # Autocast casts the output only: a float32 residual stream can exceed float16's range.
    cast_to = autocast_dtype(x) if autocast else None
    if cast_to is not None:
        dtype = dtype if dtype == torch.float64 else cast_to
    elif weight is not None and output == "half weight" and dtype == torch.float32 and weight.dtype in HALF_DTYPES:
        dtype = weight.dtype
    return Settings(shape, float(eps), centred, bool(one_plus), bool(memory_efficient), x.dtype, dtype)


def as_shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    if isinstance(normalized_shape, (tuple, list)):
        return tuple(normalized_shape)
    if isinstance(normalized_shape, (int, numbers.Integral, torch.SymInt)):
        return (normalized_shape,)
    return tuple(normalized_shape)


def _check_shapes(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: tuple[int, ...]) -> None:
    if not shape:
        raise RuntimeError("normalized_shape is empty. Give it at least the input's last dimension.")
    if not x.is_nested and x.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"input has shape {tuple(x.shape)}, but normalized_shape is {shape}. "
            "Create the layer with the input's last dimensions."
        )
    if weight is not None and weight.shape != shape:
        raise RuntimeError(f"weight has shape {tuple(weight.shape)}, but normalized_shape is {shape}.")
    if bias is not None and bias.shape != shape:
        raise RuntimeError(f"bias has shape {tuple(bias.shape)}, but normalized_shape is {shape}.")
