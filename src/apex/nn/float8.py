"""A linear layer whose three products take 8-bit floats."""

import functools
import warnings
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._ops.float8.checks import check_shapes
from apex._ops.float8.operations import FLOAT8_LINEARS, circumstances
from apex._ops.float8.products import MULTIPLE, has_products

Scaling = Literal["tensor", "row"]


def float8_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, scaling: Scaling = "tensor") -> Tensor:
    """`F.linear`, with the operands of its product and of both gradients' rounded to 8 bits.

    Scales come from the current values: one for each tensor, or with `scaling="row"` one for each row and column.
    """
    _check_scaling(scaling)
    check_shapes(input.shape[-1] if input.dim() else None, weight, bias)
    if input.is_cuda and not has_products(input.device) and not torch.compiler.is_compiling():
        _warn_of_imitation()
    outputs, features = weight.shape
    if outputs % MULTIPLE or features % MULTIPLE:
        below, right = -outputs % MULTIPLE, -features % MULTIPLE
        padded = F.pad(input, (0, right)), F.pad(weight, (0, right, 0, below))
        y = float8_linear(*padded, None if bias is None else F.pad(bias, (0, below)), scaling=scaling)
        return y[..., :outputs].contiguous()
    options = scaling == "row", *circumstances(input, (weight,))
    return FLOAT8_LINEARS(input, weight, None, None, bias, None, None, *options)


class Float8Linear(nn.Linear):
    """`nn.Linear` with the same parameters and state dict, which computes `float8_linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: Scaling = "tensor",
    ) -> None:
        _check_scaling(scaling)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scaling = scaling

    def forward(self, input: Tensor) -> Tensor:
        return float8_linear(input, self.weight, self.bias, scaling=self.scaling)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scaling={self.scaling!r}"


def _check_scaling(scaling: str) -> None:
    if scaling not in ("tensor", "row"):
        raise ValueError(f'scaling is {scaling!r}, but must be "tensor" or "row".')


@functools.cache
def _warn_of_imitation() -> None:
    warnings.warn(
        "this GPU has no fp8 products, so Float8Linear imitates them in float32, which is slower than nn.Linear.",
        RuntimeWarning,
        stacklevel=3,
    )
