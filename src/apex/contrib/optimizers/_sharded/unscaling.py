"""How DistributedFusedAdam works with a GradScaler, which cannot see its gradients."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.torch_private import grad_scaler_scale, grad_scaler_stage, inverse_scale_of_caller, tell_grad_scaler
from apex.contrib.optimizers._sharded.accumulating import AccumulatingOptimizer
from apex.optimizers._options import Group


class UnscalingOptimizer(AccumulatingOptimizer):
    """Unscaling changes only the factor that the step will apply. An overflow shows in the norm, on every rank."""

    _step_supports_amp_scaling = True
    _custom_amp_unscale_grads = True
    _found_by_scaler: dict[torch.device, Tensor] | None = None  # during its `unscale_`, and not yet told to it

    @property
    def param_groups(self) -> list[Group]:
        # `GradScaler.unscale_` looks for gradients here, and gives an optimizer no other sign that it was called.
        if (inverse := inverse_scale_of_caller()) is not None:
            self._found_by_scaler = self.unscale_grads(inverse)
        return vars(self)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        vars(self)["param_groups"] = groups

    def unscale_grads(
        self, *args: Any, inv_scale: Tensor | None = None, grad_scaler: Any = None
    ) -> dict[torch.device, Tensor]:
        """Have the step multiply gradients by `inv_scale`, or stand in for `grad_scaler.unscale_`.

        Returns {device: 1.0 if the gradients' norm is not finite, else 0.0}.
        """
        given = [value for value in (*args[:1], inv_scale, grad_scaler) if value is not None]
        if len(given) != 1:
            raise ValueError("unscale_grads needs exactly one of inv_scale and grad_scaler.")
        (inverse,) = given
        if grad_scaler is not None:
            if not grad_scaler.is_enabled():
                return {self.device: torch.zeros((), dtype=torch.float32, device=self.device)}
            if (stage := grad_scaler_stage(grad_scaler, self)) != "READY":
                done = "unscaled" if stage == "UNSCALED" else "stepped"
                raise RuntimeError(f"this optimizer has already been {done} since the scaler's last update().")
            inverse = 1 / grad_scaler_scale(grad_scaler)
        self._found_by_scaler = None  # from an iteration that took no step
        factor = inverse.reshape(()).to(self._grad_scale) if isinstance(inverse, Tensor) else inverse
        self._grad_scale = self._grad_scale * factor
        found = {self.device: (~self.grad_norm().isfinite()).float()}
        if grad_scaler is not None:
            tell_grad_scaler(grad_scaler, self, found)
        return found

    def _overflow(self, grad_scaler: Any) -> Tensor | None:
        """Whether the step is to be skipped, or None without a scaler. Unscales, unless that has been done."""
        found, self._found_by_scaler = self._found_by_scaler, None
        if grad_scaler is None or not grad_scaler.is_enabled():
            return None
        if grad_scaler_stage(grad_scaler, self) == "READY":
            self._grad_norm = None  # it may be that of only some parameters
            found = self.unscale_grads(grad_scaler=grad_scaler)
        return tell_grad_scaler(grad_scaler, self, found)
