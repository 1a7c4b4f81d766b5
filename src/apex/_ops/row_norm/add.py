"""total = residual + dropout(x + x_bias), and the norm of total, as one operation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from apex._ops.row_norm.dropout import check_dropout, draw_seed, seeded_dropout
from apex._ops.row_norm.dtypes import Output, output_dtype
from apex._ops.row_norm.function import row_norm
from apex._ops.row_norm.operation import ROW_NORM, SMALL, pytorch_cost
from apex._ops.row_norm.settings import Settings, as_shape, check_operand, fits_registers, settle
from apex._runtime.gate import backend
from apex._runtime.operation import Operation, Path, Results
from apex._runtime.precision import autocast_dtype, compute_dtype
from apex._runtime.torch_private import is_plain_eager


class AddSettings(NamedTuple):
    shape: tuple[int, ...]
    eps: float
    centred: bool
    one_plus: bool
    dropout: float
    x_dtype: torch.dtype
    residual_dtype: torch.dtype | None
    output_dtype: torch.dtype


class AddRowNorm(Operation):
    """On (x, residual, weight, bias, x_bias, seed). Its results are y, total, and the statistics of `RowNorm`.

    The kernels need a seed for dropout. The twin follows one if it is given, and otherwise calls PyTorch's dropout.
    With nothing to add or drop, total is x itself.
    """

    name, tensors, differentiable, shown, flowing = "add_row_norm", 6, 5, 2, 2
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        seed, options = torch.arange(2, device=x.device), ((int(x.shape[1]),), 1e-5, True, "input", False, 0.25, True)
        return x, x.flip(1), x[0] + 1, x[1] * 2, x[2] * 2, seed, options

    def check(self, x: Tensor, residual: Any, weight: Any, bias: Any, x_bias: Any, *others: Any) -> AddSettings:
        shape, eps, centred, output, one_plus, dropout, training = others[1]
        check_dropout(dropout)
        settle(x, weight, bias, shape, eps, centred)
        if residual is not None:
            check_operand("residual", residual, x.shape, "the input's", x)
        if x_bias is not None:
            check_operand("input_bias", x_bias, shape, "normalized_shape", x)
        eps = torch.finfo(compute_dtype(x, residual)).eps if eps is None else eps
        dtype = output_dtype(output, x, _total_dtype(x, residual), weight, bias, centred)
        dropout, residual_dtype = dropout if training else 0.0, None if residual is None else residual.dtype
        return AddSettings(shape, eps, centred, bool(one_plus), dropout, x.dtype, residual_dtype, dtype)

    def suits_kernels(self, *arguments: Any) -> bool:
        (x, residual, weight, bias, x_bias), settings = arguments[:5], AddSettings(*arguments[6:])
        if torch.compiler.is_compiling() and _is_unchanged(residual, x_bias, settings.dropout):
            return False  # an operator cannot return its argument
        sums = sum([parameter is not None for parameter in (weight, bias, x_bias)])
        return x.numel() > 0 and fits_registers(math.prod(settings.shape), 2 + sums)

    def is_small(self, *arguments: Any) -> bool:
        """Only where the twin is at most two of PyTorch's operators."""
        (x, residual, weight, bias, x_bias), settings = arguments[:5], AddSettings(*arguments[6:])
        dtypes = {_total_dtype(x, residual), *[p.dtype for p in (weight, bias) if p is not None]}
        is_bare = x_bias is None and not (settings.dropout or settings.one_plus) and dtypes == {settings.output_dtype}
        return is_bare and pytorch_cost(x.numel(), math.prod(settings.shape)) < SMALL

    def takes_kernels(self, arguments: tuple[Any, ...]) -> bool:
        route = (is_plain_eager() and self._route_for(backend(), *arguments)) or self._route(arguments)
        return route.path is not Path.TWIN

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return results[1], *tensors[2:], *results[2:]

    def twin(
        self, x: Tensor, residual: Any, weight: Any, bias: Any, x_bias: Any, seed: Any, *options: Any
    ) -> tuple[Tensor, Tensor]:
        shape, eps, centred, one_plus, dropout, _, _, dtype = options
        if x_bias is None and not dropout:
            total = x if residual is None else residual + x
        else:
            branch = x.to(compute_dtype(x, residual))
            if x_bias is not None:
                branch = branch + x_bias
            if dropout:
                branch = F.dropout(branch, dropout) if seed is None else seeded_dropout(branch, seed, shape, dropout)
            total = (branch if residual is None else residual + branch).to(_total_dtype(x, residual))
        return row_norm(total, weight, bias, shape, eps, centred, dtype, False, one_plus), total

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        x_bias: Tensor | None,
        seed: Tensor | None,
        shape: Sequence[int],
        eps: float,
        centred: bool,
        one_plus: bool,
        dropout: float,
        x_dtype: torch.dtype,
        residual_dtype: torch.dtype | None,
        output_dtype: torch.dtype,
    ) -> Results:
        if _is_unchanged(residual, x_bias, dropout):
            import apex._kernels.row_norm.forward as plain

            y, mean, rstd = plain.forward(x, weight, bias, shape, eps, centred, one_plus, output_dtype)
            return y, x, mean, rstd
        import apex._kernels.row_norm.add as kernels

        return kernels.forward(
            x, residual, weight, bias, x_bias, seed, shape, eps, centred, one_plus, dropout, output_dtype
        )

    def forward_shapes(self, x: Tensor, residual: Any, *others: Any) -> Results:
        settings = AddSettings(*others[4:])
        total = x.new_empty(x.shape, dtype=_total_dtype(x, residual))
        y, mean, rstd = ROW_NORM.forward_shapes(total, None, None, *_of_the_norm(settings, total))
        return y, total, mean, rstd

    def backward(
        self,
        dy: Tensor | None,
        dtotal: Tensor | None,
        total: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        x_bias: Tensor | None,
        seed: Tensor | None,
        mean: Tensor | None,
        rstd: Tensor,
        shape: Sequence[int],
        eps: float,
        centred: bool,
        one_plus: bool,
        dropout: float,
        x_dtype: torch.dtype,
        residual_dtype: torch.dtype | None,
        output_dtype: torch.dtype,
        wanted: Sequence[bool],
    ) -> Results:
        import apex._kernels.row_norm.add as kernels

        kept = total, weight, bias, x_bias, seed, mean, rstd
        return kernels.backward(dy, dtotal, *kept, shape, one_plus, dropout, x_dtype, residual_dtype, wanted)

    def backward_shapes(
        self, dy: Any, dtotal: Any, total: Tensor, weight: Any, bias: Any, x_bias: Any, seed: Any, *others: Any
    ) -> Results:
        *_, x_dtype, residual_dtype, _, wanted = others
        dx = total.new_empty(total.shape, dtype=x_dtype)
        dresidual = dx if seed is None and x_dtype == residual_dtype else torch.empty_like(dx, dtype=residual_dtype)
        reached = (None, None, x_bias) if dy is None else (weight, bias, x_bias)
        grads = [p.new_empty(p.shape) if p is not None and needs else None for p, needs in zip(reached, wanted[2:])]
        return dx, dresidual if wanted[1] else None, *grads

    def backward_twin(
        self, dy: Any, dtotal: Any, total: Tensor, weight: Any, bias: Any, x_bias: Any, seed: Any, *others: Any
    ) -> Results:
        statistics, settings = others[:2], AddSettings(*others[2:])
        total = total.to(compute_dtype(total))
        grad, dweight, dbias = dtotal, None, None
        if dy is not None:
            found: Any = ROW_NORM.backward_twin(dy, total, weight, bias, *statistics, *_of_the_norm(settings, total))
            grad, dweight, dbias = found[0] if dtotal is None else found[0] + dtotal, found[1], found[2]
        dx = grad.to(total.dtype)
        if seed is not None:
            dx = seeded_dropout(dx, seed, settings.shape, settings.dropout)
        dx_bias = None if x_bias is None else dx.sum_to_size(x_bias.shape).to(x_bias.dtype)
        dresidual = None if settings.residual_dtype is None else grad.to(settings.residual_dtype)
        return dx.to(settings.x_dtype), dresidual, dweight, dbias, dx_bias


def _is_unchanged(residual: Tensor | None, x_bias: Tensor | None, dropout: float) -> bool:
    return residual is None and x_bias is None and not dropout


def _total_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


def _of_the_norm(settings: AddSettings, total: Tensor) -> Settings:
    shape, eps, centred, one_plus = settings.shape, settings.eps, settings.centred, settings.one_plus
    return Settings(shape, eps, centred, one_plus, False, total.dtype, settings.output_dtype)


ADD_ROW_NORM = AddRowNorm()


def add_row_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None,
    shape: int | Sequence[int],
    eps: float | None,
    centred: bool,
    output: Output,
    one_plus: bool,
    dropout: float,
    training: bool,
) -> tuple[Tensor, Tensor]:
    """The norm and the total, both differentiable."""
    if isinstance(x, Proxy):  # torch.fx records the call whole
        given = (x, residual, weight, bias, x_bias, shape, eps, centred, output, one_plus, dropout, training)
        return x.tracer.create_proxy("call_function", add_row_norm, given, {})
    eps, dropout = None if eps is None else float(eps), float(dropout)
    options = (as_shape(shape), eps, centred, output, one_plus, dropout, training)
    arguments: tuple[Any, ...] = (x, residual, weight, bias, x_bias, None, options, autocast_dtype(x))
    if training and dropout and ADD_ROW_NORM.takes_kernels(arguments):
        arguments = (x, residual, weight, bias, x_bias, draw_seed(x.device), *arguments[6:])
    results = ADD_ROW_NORM.outputs(arguments)
    return results[0], results[1]
