"""Checks a norm's arguments, and works out its dtypes once for every path."""

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops.row_norm.dtypes import Output, output_dtype
from apex._runtime.operands import check_device, check_floating
from apex._runtime.precision import autocast_dtype, compute_dtype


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
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_floating(name, parameter)
            check_device(name, parameter, x)
    if eps is None:
        if centred:
            raise TypeError("eps is None, which only an RMS norm takes. Give a layer norm a number, such as 1e-5.")
        eps = torch.finfo(compute_dtype(x)).eps  # as in torch.nn.RMSNorm
    # Autocast casts the output only: a float32 residual stream can exceed float16's range.
    cast_to = autocast_dtype(x) if autocast else None
    dtype = output_dtype(output, x, x.dtype, weight, bias, centred)
    if cast_to is not None and dtype != torch.float64:
        dtype = cast_to
    return Settings(shape, float(eps), centred, bool(one_plus), bool(memory_efficient), x.dtype, dtype)


def check_operand(name: str, tensor: Tensor, shape: Sequence[int], owner: str, x: Tensor) -> None:
    """`tensor` must be floating-point, lie where the input `x` does, and have `shape`, which `owner` names."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but it must be a tensor.")
    if not torch.jit.is_tracing() and tensor.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but {owner} is {tuple(shape)}.")
    check_floating(name, tensor)
    check_device(name, tensor, x)


def fits_registers(width: int, held: int) -> bool:
    """Whether a multiprocessor holds a row with `held` values for each element. Narrow accesses need more addresses."""
    return width <= (16384 if held <= 3 else 12288 if held == 4 else 8192) // (2 if width % 4 else 1)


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
