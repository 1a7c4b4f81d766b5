"""What twins are written with: `torch._foreach_*`, with factors that may be numbers or 0-dim tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops.multi_tensor.rule import Scalar

_ROW = 4096


def scaled(tensors: list[Tensor], factor: Scalar) -> list[Tensor]:
    """tensors · factor. For a factor of 1 these are the same tensors, so do not write to the result."""
    return tensors if _is(factor, 1) else list(torch._foreach_mul(tensors, factor))


def scale_(tensors: list[Tensor], factor: Scalar) -> None:
    if not _is(factor, 1):
        torch._foreach_mul_(tensors, factor)


def added(tensors: list[Tensor], others: list[Tensor], factor: Scalar) -> list[Tensor]:
    """tensors + factor · others. For a factor of 0 these are the same tensors, so do not write to the result."""
    if isinstance(factor, Tensor):
        return list(torch._foreach_add(tensors, scaled(others, factor)))
    return tensors if factor == 0 else list(torch._foreach_add(tensors, others, alpha=factor))


def add_(tensors: list[Tensor], others: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        torch._foreach_add_(tensors, scaled(others, factor))
    elif factor != 0:
        torch._foreach_add_(tensors, others, alpha=factor)


def each_scaled(tensors: list[Tensor], factors: Tensor) -> list[Tensor]:
    """Each tensor times its own entry of `factors`."""
    return list(torch._foreach_mul(tensors, factors.tolist() if factors.is_cpu else factors.unbind()))


def norms(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].is_cpu:
        # The CPU sums in one long float32 run, which loses four digits over 20 million elements.
        tensors = [_row_norms(tensor) if tensor.numel() > 16 * _ROW else tensor for tensor in tensors]
    return torch.stack(torch._foreach_norm(list(tensors)))


def peaks(tensors: Sequence[Tensor]) -> Tensor:
    """The largest magnitude in each tensor, or NaN if it has one."""
    tensors = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    if tensors[0].is_cpu:  # where the infinity norm is not vectorised
        extremes = [extreme for tensor in tensors for extreme in torch.aminmax(tensor)]
        return torch.stack(extremes).view(-1, 2).abs().amax(1)
    return torch.stack(torch._foreach_norm(tensors, float("inf")))


def combine(each: Tensor, measure: str) -> Tensor:
    """The measure of all tensors together, from that of each."""
    return each.square().sum(1).sqrt() if measure == "norm" else each.amax(1)


def _row_norms(tensor: Tensor) -> Tensor:
    flat = tensor.as_strided([tensor.numel()], [1])
    whole = len(flat) // _ROW * _ROW
    return torch.cat(
        [torch.linalg.vector_norm(part, dim=1) for part in (flat[:whole].view(-1, _ROW), flat[None, whole:])]
    )


def _is(factor: Scalar, number: float) -> bool:
    return not isinstance(factor, Tensor) and factor == number
