"""LAMB with master weights."""

import torch
from torch import Tensor

from apex.optimizers._base import Params
from apex.optimizers._options import Group
from apex.optimizers._step import Step
from apex.optimizers._storage import PLAIN_STORAGE, Storage, WithMasters
from apex.optimizers.fused_lamb import FusedLAMB


class FusedMixedPrecisionLamb(FusedLAMB):
    """`FusedLAMB` for 16-bit models, GradScaler and CUDA graphs: each group's `lr` and `step` live on the device.

    Parameters of `reduced_precision_dtype` get float32 moments and, at the first step, float32 masters. If the norm
    of the gradients is not finite, a step changes nothing and is not counted.
    """

    capturable = True
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        self.reduced_precision_dtype, self._first_step = reduced_precision_dtype, step
        options = (bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging)
        super().__init__(params, lr, *options, max_grad_norm=max_grad_norm, use_nvlamb=use_nvlamb)

    @property
    def param_groups_full_precision(self) -> list[Group]:
        """The masters, group by group, with None for a parameter that has none."""
        found = self._shown_masters()
        return [{"params": list(map(found.get, group["params"]))} for group in self.param_groups]

    @property
    def _storage(self) -> Storage:
        dtype = self.reduced_precision_dtype
        return PLAIN_STORAGE if dtype is None else PLAIN_STORAGE._replace(weights=WithMasters(dtype))

    def _update(self, step: Step) -> None:
        norm = self._gradient_norm(step)
        if isinstance(norm, Tensor):
            skip = ~norm.reshape(()).isfinite()
            step.skip = skip if step.skip is None else skip | (step.skip.to(skip.device) != 0)
        self._update_by_norm(step, norm)

    def _place_scalars(self) -> None:
        for group in self.param_groups:
            group.setdefault("step", int(self._first_step))
        super()._place_scalars()
