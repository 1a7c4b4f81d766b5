"""RMS norm with a gate, in groups, or both, as one operation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from apex._ops.row_norm.dtypes import Output
from apex._ops.row_norm.function import row_norm
from apex._ops.row_norm.settings import as_shape, check_operand, fits_registers, settle
from apex._runtime.autograd import gradients_through
from apex._runtime.operation import Operation, Results
from apex._runtime.precision import autocast_dtype, compute_dtype


class GatedSettings(NamedTuple):
    shape: tuple[int, ...]
    group_size: int
    eps: float
    one_plus: bool
    gate_first: bool  # only if there is a gate
    output_dtype: torch.dtype


def check_group_size(group_size: int | None, shape: tuple[int, ...]) -> None:
    if group_size is not None and (not isinstance(group_size, int) or group_size < 1 or math.prod(shape) % group_size):
        raise ValueError(
            f"group_size is {group_size!r}, but it must be a whole divisor of the size of normalized_shape, {shape}."
        )


class GatedRowNorm(Operation):
    """On (x, gate, weight). Its results are y, and the reciprocal root mean square of each group, flat."""

    name, tensors, differentiable = "gated_row_norm", 3, 3
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return x, x.flip(1), x[0] + 1, ((int(x.shape[1]),), 1e-5, "input", False, False, 8)

    def check(self, x: Tensor, gate: Tensor | None, weight: Tensor | None, options: Any, *_: Any) -> GatedSettings:
        shape, eps, output, one_plus, gate_first, group_size = options
        norm = settle(x, weight, None, shape, eps, False, output, False, one_plus)
        check_group_size(group_size, shape)
        if gate is not None:
            check_operand("gate", gate, x.shape, "the input's", x)
        group_size = math.prod(shape) if group_size is None else group_size
        gate_first = bool(gate_first) and gate is not None
        return GatedSettings(shape, group_size, norm.eps, norm.one_plus, gate_first, norm.output_dtype)

    def suits_kernels(self, *arguments: Any) -> bool:
        settings = GatedSettings(*arguments[3:])
        return arguments[0].numel() > 0 and fits_registers(settings.group_size, 5 if settings.gate_first else 3)

    def twin(self, x: Tensor, gate: Any, weight: Tensor | None, *options: Any) -> Tensor:
        shape, group_size, eps, one_plus, gate_first, dtype = options
        work = compute_dtype(x, gate, weight)
        if gate_first:
            x, gate = x * F.silu(gate.to(work)), None
        if group_size == math.prod(shape):
            y = row_norm(x, weight, None, shape, eps, False, dtype if gate is None else work, False, one_plus)
        else:
            groups = x.flatten(-len(shape)).unflatten(-1, (math.prod(shape) // group_size, group_size))
            y = row_norm(groups, None, None, (group_size,), eps, False, work).reshape(x.shape)
            if weight is not None:
                y = y * (weight.to(work) + 1 if one_plus else weight)
        return (y if gate is None else y * F.silu(gate.to(work))).to(dtype)

    def forward(
        self,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor | None,
        shape: Sequence[int],
        group_size: int,
        eps: float,
        one_plus: bool,
        gate_first: bool,
        output_dtype: torch.dtype,
    ) -> Results:
        import apex._kernels.row_norm.gated as kernels

        return kernels.forward(x, gate, weight, shape, group_size, eps, one_plus, gate_first, output_dtype)

    def forward_shapes(self, x: Tensor, gate: Any, weight: Any, *options: Any) -> Results:
        settings = GatedSettings(*options)
        rstd = x.new_empty(x.numel() // settings.group_size, dtype=torch.float32)
        return x.new_empty(x.shape, dtype=settings.output_dtype), rstd

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor | None,
        rstd: Tensor,
        shape: Sequence[int],
        group_size: int,
        eps: float,
        one_plus: bool,
        gate_first: bool,
        output_dtype: torch.dtype,
        wanted: Sequence[bool],
    ) -> Results:
        import apex._kernels.row_norm.gated as kernels

        return kernels.backward(dy, x, gate, weight, rstd, shape, group_size, one_plus, gate_first, wanted[2])

    def backward_shapes(self, dy: Tensor, x: Tensor, gate: Any, weight: Any, *others: Any) -> Results:
        return [None if t is None else t.new_empty(t.shape) for t in (x, gate, weight if others[-1][2] else None)]

    def backward_twin(self, dy: Tensor, x: Tensor, gate: Any, weight: Any, rstd: Tensor, *options: Any) -> Results:
        return gradients_through(lambda *tensors: self.twin(*tensors, *options), (x, gate, weight), dy)


GATED_ROW_NORM = GatedRowNorm()


def gated_row_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    shape: int | Sequence[int],
    eps: float | None,
    output: Output,
    one_plus: bool,
    gate_first: bool,
    group_size: int | None,
) -> Tensor:
    if isinstance(x, Proxy):  # torch.fx records the call whole
        given = (x, gate, weight, shape, eps, output, one_plus, gate_first, group_size)
        return x.tracer.create_proxy("call_function", gated_row_norm, given, {})
    if gate is None and group_size is None:
        return row_norm(x, weight, None, shape, eps, False, output, False, one_plus)
    options = (as_shape(shape), None if eps is None else float(eps), output, one_plus, gate_first, group_size)
    return GATED_ROW_NORM.outputs((x, gate, weight, options, autocast_dtype(x)))[0]
