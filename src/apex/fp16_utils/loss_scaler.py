"""Stand-alone loss scalers, whose state is plain numbers that the caller updates."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import gradients
from apex.fp16_utils.fp16util import to_python_float

__all__ = ["DynamicLossScaler", "LossScaler", "to_python_float"]


class _Scaler:
    cur_scale: float

    @property
    def loss_scale(self) -> float:
        """The current scale."""
        return self.cur_scale

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Backpropagate the loss times the scale."""
        (loss * self.cur_scale).backward(retain_graph=retain_graph)

    def scale_gradient(self, module: Any, grad_in: Sequence[Tensor | None], grad_out: Any) -> tuple[Any, ...]:
        """A module's backward hook that scales the gradients passing through it."""
        return tuple(None if grad is None else self.cur_scale * grad for grad in grad_in)


class LossScaler(_Scaler):
    """A static scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """False: a static scaler does not look."""
        return False

    @staticmethod
    def _has_inf_or_nan(x: Tensor) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """Leaves the scale as it is."""


class DynamicLossScaler(_Scaler):
    """A scale that an overflow divides by `scale_factor`, down to 1, and `scale_window` clean steps multiply by it."""

    def __init__(self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000) -> None:
        self.cur_scale, self.scale_factor, self.scale_window = init_scale, scale_factor, scale_window
        self.cur_iter, self.last_overflow_iter = 0, -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        """Whether any of their gradients holds inf or NaN."""
        return gradients.has_nonfinite([p.grad for p in params if p.grad is not None])

    @staticmethod
    def _has_inf_or_nan(x: Tensor) -> bool:
        return gradients.has_nonfinite([x])

    def update_scale(self, overflow: bool) -> None:
        """Shrink the scale after an overflow, but not below 1, or grow it after `scale_window` clean steps."""
        if overflow:
            self.cur_scale, self.last_overflow_iter = max(self.cur_scale / self.scale_factor, 1), self.cur_iter
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1


torch.serialization.add_safe_globals([LossScaler, DynamicLossScaler])
