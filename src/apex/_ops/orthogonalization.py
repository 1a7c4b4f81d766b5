"""The Newton-Schulz iteration of Muon, on a batch of matrices and in place.

    X ← X / max(‖X‖, eps);   then at each step   R = X·Xᵀ,   X ← P·X   with   P = a·I + b·R + c·R²

A tall matrix is taken transposed. The kernels take several steps at once on the small side, where the next R is P·R·P
and every product is symmetric, and then multiply X by the product of those P.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex._runtime import gate
from apex._runtime.precision import autocast_off
from apex._runtime.torch_private import is_plain_eager

# Rounding gives R small negative eigenvalues, which grow by a² at each step until R is computed from X again.
_MOST_GROWTH, _LONGEST_ROUND = 200, 3
_LEAST_EPS = 1e-18  # its square is a float32


class Iteration(NamedTuple):
    coefficients: tuple[float, float, float]
    steps: int
    eps: float


def working_dtype(device: torch.device) -> torch.dtype:
    """Most CPUs are many times slower in bfloat16."""
    return torch.bfloat16 if device.type != "cpu" or _takes_kernels(device) else torch.float32


def scratch_elements(rows: int, columns: int) -> int:
    """For each matrix, in the working dtype."""
    return rows * columns + 4 * min(rows, columns) ** 2


def orthogonalize(x: Tensor, iteration: Iteration, scratch: Tensor) -> None:
    """`x` is (count, rows, columns), contiguous and in the working dtype, as is the vector `scratch`."""
    if not x.numel():
        return
    count, size = len(x), min(x.shape[1:])
    other = scratch[: x.numel()].view(x.shape)
    squares = scratch[x.numel() : x.numel() + 4 * count * size**2].view(4, count, size, size)
    with torch.no_grad(), autocast_off(x):
        norms = _norms(x).clamp_(min=max(iteration.eps, _LEAST_EPS))
        iterate = _on_kernels if iteration.steps and _takes_kernels(x.device) else _on_pytorch
        if (result := iterate(x, other, squares, norms, iteration)) is not x:
            x.copy_(result)


def _takes_kernels(device: torch.device) -> bool:
    return is_plain_eager() and gate.kernels_run_on(device)


def _norms(x: Tensor) -> Tensor:
    """Row by row on a CPU, which sums in one long run."""
    parts = torch.linalg.vector_norm(x, dim=2, dtype=torch.float32) if x.is_cpu else x.flatten(1)
    return torch.linalg.vector_norm(parts, dim=1, dtype=torch.float32)


def _wide(x: Tensor) -> Tensor:
    return x.mT if x.shape[1] > x.shape[2] else x


def _multiplied(square: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of the product whose wide form is square·x."""
    return (x, square.mT) if x.shape[1] > x.shape[2] else (square, x)


def _on_pytorch(x: Tensor, other: Tensor, squares: Tensor, norms: Tensor, iteration: Iteration) -> Tensor:
    (a, b, c), (gram, update) = iteration.coefficients, squares[:2]
    x.div_(norms.view(-1, 1, 1))
    for _ in range(iteration.steps):
        torch.bmm(_wide(x), _wide(x).mT, out=gram)
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=update)
        x, other = torch.baddbmm(x, *_multiplied(update, x), beta=a, out=other), x
    return x


def _on_kernels(x: Tensor, other: Tensor, squares: Tensor, norms: Tensor, iteration: Iteration) -> Tensor:
    from apex._kernels.symmetric import symmetric_product

    for number, steps in enumerate(_rounds(iteration)):
        power = int(number == 0)  # X is normalised by way of the small matrices
        gram, *spare = squares.view(torch.float16).unbind()  # whose values are now near 1, and need the precision
        symmetric_product(_wide(x), _wide(x), gram, None, norms, 2 * power)
        factor = _factor_of_round(symmetric_product, gram, spare, iteration.coefficients, steps, norms, power)
        x, other = torch.bmm(*_multiplied(factor, x), out=other), x
    return x


def _rounds(iteration: Iteration) -> Sequence[int]:
    """How many steps each takes. The short one comes first, while R has the widest range."""
    growth = max(iteration.coefficients[0] ** 2, 2)
    longest = min(1 + int(math.log(_MOST_GROWTH, growth)), _LONGEST_ROUND)
    whole, rest = divmod(iteration.steps, longest)
    return [rest] * bool(rest) + [longest] * whole


def _factor_of_round(
    product: Callable[..., None],
    gram: Tensor,
    spare: list[Tensor],
    coefficients: tuple[float, float, float],
    steps: int,
    norms: Tensor,
    power: int,
) -> Tensor:
    """The product of the steps' P, over norms^power, in bfloat16. Overwrites `gram`."""
    p, total, free = spare
    if steps == 1:
        product(gram, gram, result := free.view(torch.bfloat16), coefficients, norms, power)
        return result
    product(gram, gram, total, coefficients)
    for step in range(2, steps + 1):
        last = total if step == 2 else p
        product(last, gram, free)
        product(free, last, gram)
        product(gram, gram, p, coefficients)
        if step < steps:
            product(total, p, free)
            total, free = free, total
    product(total, p, result := free.view(torch.bfloat16), None, norms, power)
    return result
