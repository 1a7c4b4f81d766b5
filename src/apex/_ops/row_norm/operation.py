"""The row norm as an operation, on (x, weight, bias) and the fields of `Settings`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.row_norm.settings import Settings, least_gain, settle
from apex._ops.row_norm.twin import row_norm_backward_torch, row_norm_forward_torch, row_norm_torch
from apex._runtime.autograd import gradients_through
from apex._runtime.operation import Operation, Results

# Of `pytorch_cost`. The twin runs below the first, and below the second if it is PyTorch's one operator.
SMALL, SMALL_FOR_OPERATOR = 2**22, 2**24


def pytorch_cost(size: int, width: int) -> int:
    """The device time of PyTorch's operator, in elements. A node in Python costs the host more than a small one does.

    It gives each row a block of threads, so a narrow row costs as much as one of 512, and few rows as much as 512.
    An odd width triples its time.
    """
    return max(size // width, 512) * max(width, 512) * (3 if width % 4 else 1) if width else 0


class RowNorm(Operation):
    """Its results are y, the mean (None for RMS norm) and the reciprocal standard deviation, both flat."""

    name, tensors, differentiable = "row_norm", 3, 3
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return x, x[0] + 1, None, ((int(x.shape[1]),), 1e-5, False)

    def check(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Any, *_: Any) -> Settings:
        """The `options` are those of `settle`. The rest only joins the signature."""
        return settle(x, weight, bias, *options)

    def is_small(self, *arguments: Any) -> bool:
        settings = Settings(*arguments[3:])
        return pytorch_cost(arguments[0].numel(), math.prod(settings.shape)) < SMALL and not settings.memory_efficient

    def gains_when_compiled(self, *arguments: Any) -> bool:
        """The compiler fuses RMS norm with a residual sum so well that it leads until rows get wide."""
        settings = Settings(*arguments[3:])
        return settings.centred or settings.memory_efficient or math.prod(settings.shape) >= 8192

    def is_lean(self, *arguments: Any) -> bool:
        return Settings(*arguments[3:]).memory_efficient and arguments[0].numel() > 0

    def exposes_last(self, *options: Any) -> bool:
        """With x gone, a second derivative must flow back through the standard deviation."""
        return Settings(*options).memory_efficient

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        (x, weight, bias), (y, mean, rstd), memory_efficient = tensors, results, options[4]
        return (y, weight, bias, None, rstd) if memory_efficient else (x, weight, bias, mean, rstd)

    def twin(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
        return row_norm_torch(x, weight, bias, Settings(*options))

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        shape: Sequence[int],
        eps: float,
        centred: bool,
        one_plus: bool,
        memory_efficient: bool,
        input_dtype: torch.dtype,
        output_dtype: torch.dtype,
    ) -> Results:
        import apex._kernels.row_norm.forward as kernels

        return kernels.forward(x, weight, bias, shape, eps, centred, one_plus, output_dtype)

    def forward_shapes(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Results:
        settings = Settings(*options)
        rows = math.prod(x.shape[: -len(settings.shape)])
        mean, rstd = x.new_empty(rows, dtype=torch.float32), x.new_empty(rows, dtype=torch.float32)
        return x.new_empty(x.shape, dtype=settings.output_dtype), mean if settings.centred else None, rstd

    def forward_twin(self, *arguments: Any) -> Results:
        x, weight, bias, *options = arguments
        return row_norm_forward_torch(x, weight, bias, Settings(*options))

    def backward(
        self,
        dy: Tensor,
        saved: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        rstd: Tensor,
        shape: Sequence[int],
        eps: float,
        centred: bool,
        one_plus: bool,
        memory_efficient: bool,
        input_dtype: torch.dtype,
        output_dtype: torch.dtype,
        wanted: Sequence[bool],
    ) -> Results:
        import apex._kernels.row_norm.backward as kernels

        least = least_gain(eps) if memory_efficient else None
        return kernels.backward(
            dy, saved, weight, bias, mean, rstd, shape, least, centred, one_plus, input_dtype, wanted[1] or wanted[2]
        )

    def backward_shapes(self, dy: Tensor, saved: Tensor, weight: Any, bias: Any, *others: Any) -> Results:
        *_, input_dtype, _, wanted = others
        dweight, dbias = [p.new_empty(p.shape) if p is not None and any(wanted[1:]) else None for p in (weight, bias)]
        return saved.new_empty(saved.shape, dtype=input_dtype), dweight, dbias

    def backward_twin(
        self,
        dy: Any,
        saved: Tensor,
        weight: Any,
        bias: Any,
        mean: Any,
        rstd: Tensor,
        *options: Any,
        of_last: Any = None,
    ) -> Results:
        settings = Settings(*options)
        if torch.is_grad_enabled() and not settings.memory_efficient:
            return gradients_through(lambda x, w, b: row_norm_torch(x, w, b, settings), (saved, weight, bias), dy)
        dy = torch.zeros_like(saved) if dy is None else dy
        return row_norm_backward_torch(dy, saved, weight, bias, mean, rstd, settings, of_last)


ROW_NORM = RowNorm()
