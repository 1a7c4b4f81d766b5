"""The MLP's two passes, without autograd. The products are PyTorch's, and `between` is the kernels or their twins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.mlp.twin import project
from apex._ops.weight_gradient import weight_gradient


def forward(
    between: Any,
    x: Tensor,
    gate: Tensor | None,
    up: Any,
    down: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    form: str,
    activation: str,
    transposed: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, and the one or two matrices of pre-activations."""
    rows = as_rows(x)
    first = project(rows, up, up_bias, transposed) if gate is None else project(rows, gate, gate_bias, transposed)
    second = project(rows, up, up_bias, transposed) if form == "separate" else None
    y = project(between.forward(first, second, form, activation), down, down_bias, transposed)
    # Detached, because the caller could not change a view in place.
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1).detach(), first, second


def backward(
    between: Any,
    overwrite: bool,
    dy: Tensor,
    x: Tensor,
    gate: Tensor | None,
    up: Any,
    down: Tensor,
    first: Tensor,
    second: Tensor | None,
    form: str,
    activation: str,
    transposed: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The `wanted` gradients of x, the three weights and the three biases. Those of the biases share their memory."""
    wants_x, wants_gate, wants_up, wants_down, wants_gate_bias, wants_up_bias, wants_down_bias = wanted
    # A hook may have given back what was kept at other strides.
    dy, first, second = as_rows(dy), first.contiguous(), None if second is None else second.contiguous()
    if not (wants_x or wants_gate or wants_up or wants_gate_bias or wants_up_bias):
        hidden = between.forward(first, second, form, activation) if wants_down else None
        ddown = None if hidden is None else _weight_gradient(hidden, dy, down, transposed)
        return None, None, None, ddown, None, None, dy.sum(0) if wants_down_bias else None

    dfirst, dsecond, hidden, first_sums, second_sums, ddown_bias = between.backward(
        torch.mm(dy, down.t() if transposed else down),
        *(first, second, dy if wants_down_bias else None, form, activation),
        *(wants_down, wants_gate_bias or wants_up_bias or wants_down_bias, overwrite),
    )
    ddown = _weight_gradient(hidden, dy, down, transposed) if wants_down else None
    del hidden, dy  # the other gradients take their memory

    weight = up if gate is None else gate
    dx = None
    if wants_x:
        dx = torch.mm(dfirst, weight.t() if transposed else weight)
        if dsecond is not None:
            dx.addmm_(dsecond, up.t() if transposed else up)
        dx = dx if x.dim() == 2 else dx.view(x.shape)
    of_up, up_sums = (dfirst, first_sums) if gate is None else (dsecond, second_sums)
    rows = as_rows(x) if wants_gate or wants_up else x
    dgate = _weight_gradient(rows, dfirst, weight, transposed) if wants_gate else None
    dup = _weight_gradient(rows, of_up, up, transposed) if wants_up else None
    return (
        dx,
        dgate,
        dup,
        ddown,
        first_sums if wants_gate_bias else None,
        up_sums if wants_up_bias else None,
        ddown_bias,
    )


def is_by_column(weight: Tensor) -> bool:
    between_rows, between_columns = weight.stride()
    return between_rows < between_columns


def _weight_gradient(x: Tensor, dy: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """Laid out as the weight is, so that autograd keeps it without a copy."""
    by_column = is_by_column(weight)
    gradient = weight_gradient(x, dy) if transposed == by_column else weight_gradient(dy, x)
    return gradient.t() if by_column else gradient


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.dim() == 2 else tensor.contiguous().view(-1, tensor.shape[-1])
