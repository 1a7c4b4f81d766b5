"""How DistributedFusedAdam works with a GradScaler, which cannot see its gradients."""

from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import grad_scaler as edge
from apex._mixed_precision.context import PLAIN, StepContext
from apex.contrib.optimizers._sharded.accumulating import AccumulatingOptimizer
from apex.contrib.optimizers._sharded.grid import Grid
from apex.optimizers._base import Params
from apex.optimizers._options import Group


class UnscalingOptimizer(AccumulatingOptimizer):
    """Unscaling changes only the factor that the step will apply. An overflow shows in the norm, on every rank."""

    _step_supports_amp_scaling = True
    _custom_amp_unscale_grads = True

    def __init__(self, params: Params, defaults: Group, grid: Grid) -> None:
        self._found_by_scaler: edge.Flags | None = None  # once its `unscale_` has come for the present gradients
        super().__init__(params, defaults, grid)
        edge.take_over_unscaling(self._unscale_for_scaler)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Clear all gradients. With `contiguous_grad_buffer` and not `set_to_none`, `.grad` is then the accumulator."""
        super().zero_grad(set_to_none)
        self._found_by_scaler = None

    def unscale_grads(self, *args: Any, inv_scale: Tensor | None = None, grad_scaler: Any = None) -> edge.Flags:
        """Have the step multiply gradients by `inv_scale`, or stand in for `grad_scaler.unscale_`.

        Returns {device: 1.0 if the gradients' norm is not finite, else 0.0}.
        """
        given = [value for value in (*args[:1], inv_scale, grad_scaler) if value is not None]
        if len(given) != 1:
            raise ValueError("unscale_grads needs exactly one of inv_scale and grad_scaler.")
        if grad_scaler is None:
            found = {self.device: self._find_overflow()}
            self._grad_scale = self._factor_after(given[0])
            return found
        if grad_scaler.is_enabled():
            edge.unscale_with(self._unscale_for_scaler, grad_scaler, self)
        return self._found_by_scaler or {self.device: torch.zeros((), dtype=torch.float32, device=self.device)}

    def _context(self, grad_scaler: Any) -> StepContext:
        """What a scaler has left for the step to do."""

        def find_overflow() -> Tensor:
            self._grad_norm = None  # it may be that of only some parameters
            return self._find_overflow()

        if grad_scaler is not None and grad_scaler.is_enabled() and edge.has_passed_over(grad_scaler, self):
            raise RuntimeError(
                "this scaler's unscale_ looked for gradients in .grad, where DistributedFusedAdam keeps none. "
                "Call optimizer.unscale_grads(grad_scaler=scaler) in its place."
            )
        return edge.completed(PLAIN, self, grad_scaler, find_overflow, self._found_by_scaler)

    def _factor_after(self, inverse: Any) -> Tensor:
        if inverse is None:
            return self._grad_scale
        return self._grad_scale * (inverse.reshape(()).to(self._grad_scale) if isinstance(inverse, Tensor) else inverse)

    def _find_overflow(self) -> Tensor:
        return (~self.grad_norm().isfinite()).float()

    def _unscale_for_scaler(self, inverse: Tensor) -> edge.Flags:
        self._found_by_scaler = self.unscale_grads(inverse)
        return self._found_by_scaler
