"""The casts in PyTorch operators, without autograd. The kernels have the same names.

A cast returns five things, with None for those not `wanted`: the rounded matrix and its scale; the transpose, with its
rows padded by zeros, and its scale; and the sums of the columns before rounding.

A scale is the least power of 2, or of 2**step, that keeps the largest value in range. So scaling itself rounds nothing,
and nothing saturates. If any value is not finite the scale is NaN, and with it the whole product.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.float8.products import MULTIPLE, Format, Scaled
from apex._ops.mlp import twin as mlp

Wanted = tuple[bool, bool, bool]


def cast_by_tensor(parts: Sequence[Tensor], dim: int, format: Format, wanted: Wanted, guess: Any, earlier: Any) -> Any:
    """Of the parts joined along `dim`. The kernels start from a `guess` at the scale, and reuse an `earlier` cast."""
    matrix = torch.cat(list(parts), dim).float()
    values, scale = rounded(matrix, format, False)
    turned = rounded(padded(matrix.t()), format, False).values if wanted[1] else None
    return values if wanted[0] else None, scale, turned, scale, matrix.sum(0) if wanted[2] else None


def cast_by_row(source: Tensor, dtype: torch.dtype, wanted: Wanted) -> Any:
    """The transpose has scales for its own rows."""
    plain = rounded(source, Format(dtype, 1), True) if wanted[0] else (None, None)
    turned = rounded(padded(source.t()), Format(dtype, 1), True) if wanted[1] else (None, None)
    return *plain, *turned, source.float().sum(0) if wanted[2] else None


def cast_hidden(first: Tensor, form: str, activation: str, format: Format, guess: Any) -> Scaled:
    """An MLP's hidden activation, from its pre-activations."""
    return rounded(mlp.forward(first.float(), None, form, activation), format, False)


def cast_before_hidden(
    dh: Tensor,
    first: Tensor,
    form: str,
    activation: str,
    hidden_dtype: torch.dtype | None,
    hidden_scale: Tensor,
    format: Format,
    wanted: Wanted,
    guess: Any,
) -> Any:
    """Given its dtype, the transpose of what `cast_hidden` gave; and the cast of the gradient of `first`."""
    dfirst, _, hidden = mlp.backward(dh.float(), first.float(), None, None, form, activation, True, False, False)[:3]
    assert dfirst is not None and hidden is not None
    turned = hidden_dtype and padded(hidden.t() / hidden_scale).contiguous().to(hidden_dtype)
    return turned, cast_by_tensor([dfirst], 0, format, wanted, guess, None)


def rounded(matrix: Tensor, format: Format, by_row: bool) -> Scaled:
    sizes = (matrix := matrix.float().contiguous()).abs()
    if sizes.numel():
        size = sizes.amax(1, keepdim=True) if by_row else sizes.amax()
    else:
        size = sizes.sum(1, keepdim=True) if by_row else sizes.sum()
    (fraction, power), (top_fraction, top_power) = torch.frexp(size), math.frexp(torch.finfo(format.dtype).max)
    exponent = (top_power - power - (fraction > top_fraction).int()) // format.step * format.step
    factor = torch.exp2(exponent.where(size > 0, 126).clamp(max=126).double()).float()
    return Scaled((matrix * factor).to(format.dtype), factor.reciprocal().where(size.isfinite(), math.nan))


def padded(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % MULTIPLE))
