"""Lazy logits, in the terms of `linear_cross_entropy`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._optimize.logits.witness import Witness

Operands = tuple[Tensor, Tensor, Tensor | None]


class Formula(NamedTuple):
    """`scale * linear(*operands())`, or with a cap `cap * tanh` of that, with the classes moved to `axis`."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the product
    witnesses: tuple[Witness, ...]
    axis: int
    # Applied only when the operands are needed, where autograd sees it. They keep the input's features at `axis`.
    edits: tuple[Callable[..., Operands], ...] = ()
    scale: float = 1.0
    cap: float | None = None

    def edited(self, edit: Callable[..., Operands]) -> "Formula":
        return self._replace(edits=(*self.edits, edit))

    def on_rows(self, edit: Callable[[Tensor], Tensor]) -> "Formula":
        return self.edited(lambda input, weight, bias: (edit(input), weight, bias))

    def operands(self) -> Operands:
        input, weight, bias = self.input, self.weight, self.bias
        for edit in self.edits:
            input, weight, bias = edit(input, weight, bias)
        return input if self.axis == input.dim() - 1 else input.movedim(self.axis, -1), weight, bias

    def is_larger_than_its_value(self) -> bool:
        """Whether the input that it holds on to takes more memory than the logits would."""
        classes, features = self.weight.shape
        return features * self.input.itemsize > classes * self.dtype.itemsize

    def evaluate(self, dtype: torch.dtype) -> Tensor:
        input, weight, bias = [None if t is None else t.to(self.dtype) for t in self.operands()]
        logits = F.linear(input, weight, bias).to(dtype)  # type: ignore[arg-type]
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap is not None:
            logits.tanh_().mul_(self.cap)
        return logits.movedim(-1, self.axis)
