"""What twins are written with: `torch._foreach_*` in place, with factors that may be numbers or 0-dim tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor.rule import Scalar, Work

_ROW = 4096


def scale_(tensors: list[Tensor], factor: Scalar) -> None:
    if not _is(factor, 1):
        torch._foreach_mul_(tensors, factor)


def scale_each_(tensors: list[Tensor], factors: Tensor) -> list[Tensor]:
    """Each tensor times its own entry of `factors`."""
    torch._foreach_mul_(tensors, factors.tolist() if factors.is_cpu else factors.unbind())
    return tensors


def add_(tensors: list[Tensor], others: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        torch._foreach_addcmul_(tensors, others, [factor] * len(tensors))
    elif factor != 0:
        torch._foreach_add_(tensors, others, alpha=factor)


def copied(work: Work, tensors: list[Tensor]) -> list[Tensor]:
    """In a spare list."""
    torch._foreach_copy_(result := work.spare(), tensors)
    return result


def weighted(work: Work, x: list[Tensor], a: Scalar, y: Any = None, b: Scalar = 0.0) -> list[Tensor]:
    """a·x + b·y, in a spare list. For the weights 1 and 0 this is x itself, so do not write to the result."""
    if _is(a, 1) and _is(b, 0):
        return x
    scale_(result := copied(work, x), a)
    add_(result, y, b)
    return result


def roots(work: Work, squares: list[Tensor], inside: Scalar = 0.0) -> list[Tensor]:
    """√(squares + inside), in a spare list."""
    result = copied(work, squares)
    if inside:
        torch._foreach_add_(result, float(inside))
    torch._foreach_sqrt_(result)
    return result


def divided_by_(tensors: list[Tensor], divisors: list[Tensor], addend: Scalar) -> list[Tensor]:
    """tensors / (divisors + addend), in the place of the divisors."""
    torch._foreach_add_(divisors, float(addend))
    if divisors[0].is_cpu:
        return [torch.div(tensor, divisor, out=divisor) for tensor, divisor in zip(tensors, divisors)]
    torch._foreach_reciprocal_(divisors)  # two launches, where the loop has one for each tensor
    torch._foreach_mul_(divisors, tensors)
    return divisors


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
