"""The operands of a matrix product or a convolution: how they are cast and padded, and that they go together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._runtime.precision import autocast_dtype


def operand_dtype(tensor: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    """The dtype of `tensor` once autocast to `autocast` (None: off) has acted on it."""
    dtype = tensor.dtype
    return dtype if autocast is None or dtype == torch.float64 or not dtype.is_floating_point else autocast


def follow_autocast(tensor: Tensor) -> Tensor:
    """`tensor`, cast differentiably as autocast would for `F.linear`."""
    dtype = operand_dtype(tensor, autocast_dtype(tensor))
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def with_zeros(tensor: Tensor, *extra: int) -> Tensor:
    """Longer by `extra`, from the last dimension on. `F.pad` would fill the whole result, and copy its gradient."""
    for axis, count in zip((-1, -2), extra):
        if count:
            shape = list(tensor.shape)
            shape[axis] = count
            tensor = torch.cat((tensor, tensor.new_zeros(shape)), axis)
    return tensor


def check_floating(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, but it must be floating-point.")


def check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but the input is on {x.device}. Move one of them.")


def check_alike(name: str, tensor: Tensor, x: Tensor) -> None:
    """`tensor` must be on the device of the input `x`, and have its dtype once autocast has acted."""
    check_device(name, tensor, x)
    if tensor.dtype != x.dtype:
        autocast = autocast_dtype(x)
        if operand_dtype(tensor, autocast) != operand_dtype(x, autocast):
            raise RuntimeError(f"{name} has dtype {tensor.dtype}, but the input has {x.dtype}. Cast one of them.")


def wanted_among(tensors: Sequence[Tensor | None], wanted: Sequence[bool]) -> tuple[bool, ...]:
    """No gradient is wanted of a tensor that is not there."""
    return tuple([wants and tensor is not None for tensor, wants in zip(tensors, wanted)])
