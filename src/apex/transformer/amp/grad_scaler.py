"""PyTorch's GradScaler with one overflow flag for the model group. The hooks that this overrides are private."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from apex._distributed.collectives import all_reduce
from apex._mixed_precision.grad_scaler import FLAGS as FLAGS
from apex._mixed_precision.grad_scaler import Flags as Flags
from apex.transformer import parallel_state
from apex.transformer._device import current_device


class GradScaler(torch.amp.GradScaler):
    """All ranks of a model group skip a step, and change the scale, together. `step` and `update` are collective."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        super().__init__(device, init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """PyTorch's `step`, skipped on all ranks of the model group if any has overflowed. Collective."""
        if self.is_enabled() and "closure" not in kwargs:  # the base class refuses a closure
            self._check_scale_growth_tracker("step")
            record = self._per_optimizer_states[id(optimizer)]
            if record["stage"] is OptState.READY:
                if _unscales_itself(optimizer) or not getattr(optimizer, "_step_supports_amp_scaling", False):
                    self.unscale_(optimizer)
                elif "grad_scaler" in inspect.signature(optimizer.step).parameters:
                    _plant_overflow(optimizer, *self._check_inf_per_device(optimizer).values())
            if record["stage"] is OptState.UNSCALED:
                record[FLAGS] = self._shared(record[FLAGS].values())
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """PyTorch's `update`, by the overflows of the whole model group. Collective without `new_scale`."""
        if self.is_enabled() and new_scale is None and (records := list(self._per_optimizer_states.values())):
            records[0][FLAGS] = self._shared(flag for record in records for flag in record[FLAGS].values())
        super().update(float(new_scale) if isinstance(new_scale, int) else new_scale)

    def _shared(self, flags: Iterable[Tensor]) -> Flags:
        scale, _ = self._check_scale_growth_tracker("step")
        found = torch.zeros((), dtype=torch.float32, device=current_device())
        for flag in flags:
            found = torch.maximum(found, flag.reshape(()).to(found))
        if parallel_state.model_parallel_is_initialized():
            group = parallel_state.get_model_parallel_group()
            if group.size() > 1:
                all_reduce(found, group, largest=True)
        return {scale.device: found.to(scale.device)}

    def _check_scale_growth_tracker(self, funcname: str) -> tuple[Tensor, Tensor]:
        if self._scale is None:  # only the last stage of a pipeline has a loss to call `scale` on
            self._lazy_init_scale_growth_tracker(current_device())
        return super()._check_scale_growth_tracker(funcname)

    def _check_inf_per_device(self, optimizer: Optimizer) -> Any:
        flags = self._shared(super()._check_inf_per_device(optimizer).values())
        self._per_optimizer_states[id(optimizer)][FLAGS] = flags
        return flags

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Flags:
        if _unscales_itself(optimizer):
            return optimizer.unscale_grads(inv_scale, found_inf, allow_fp16)
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)


def _unscales_itself(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_custom_amp_unscale_grads", False)


def _plant_overflow(optimizer: Optimizer, found: Tensor) -> None:
    """An optimizer that is handed the scaler looks at its own gradients only, so show it another rank's overflow there.

    Reading the flag and skipping the call instead would make the host wait for the GPU.
    """
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None and p.numel()]
    if grads:
        grad = min(grads, key=Tensor.numel)
        grad.detach().mul_(torch.where(found > 0, math.nan, 1.0).to(grad.device))
