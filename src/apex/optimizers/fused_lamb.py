"""LAMB."""

from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.context import PLAIN, StepContext
from apex._ops import scaling
from apex._ops.multi_tensor import Scalar
from apex._ops.updates.lamb import lamb
from apex._ops.updates.moments import Moments
from apex.optimizers._base import Closure, FusedOptimizer, Params
from apex.optimizers._modern_options import take_options
from apex.optimizers._options import Group, check_options
from apex.optimizers._step import Step


class FusedLAMB(FusedOptimizer):
    """LAMB (You et al., 2020): Adam's update, rescaled for each tensor to the size of its weights.

        g ← g·min(1, max_grad_norm / ‖all gradients‖)
        m ← β1·m + (1 − β1)·g,   v ← β2·v + (1 − β2)·g²,   c = 1 − β^step
        u = (m/c1) / (√(v/c2) + eps) + weight_decay·p,   p ← p − lr·(‖p‖/‖u‖)·u

    The ratio is 1 if either norm is 0 and, unless `use_nvlamb`, in groups without decay. A `max_grad_norm` of 0 or
    None clips nothing. Without `adam_w_mode` the decay joins g; without `grad_averaging`, g enters m whole.

    The keyword-only options are `FusedAdam`'s. `clip_grad_norm` applies before `max_grad_norm`, and shares its norm.

    >>> weight = torch.nn.Parameter(torch.full((1,), 4.0))
    >>> weight.grad = torch.tensor([2.0])
    >>> FusedLAMB([weight], lr=0.25).step()
    >>> round(weight.item(), 4)
    3.0
    """

    store_param_remainders = stochastic_rounding = False
    exp_avg_dtype: torch.dtype | None = None
    exp_avg_sq_dtype: torch.dtype | None = None
    _state_names = ("exp_avg", "exp_avg_sq")
    _keeps_small_updates = (
        "Use FusedMixedPrecisionLamb with their reduced_precision_dtype or, for bfloat16, FusedLAMB with "
        "store_param_remainders=True or stochastic_rounding=True."
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        clip_grad_norm: float | None = None,
        store_param_remainders: bool = False,
        stochastic_rounding: bool = False,
        exp_avg_dtype: torch.dtype | None = None,
        exp_avg_sq_dtype: torch.dtype | None = None,
        rounding_seed: int = 0,
    ) -> None:
        check_options({"amsgrad": amsgrad})
        self.adam_w_mode, self.use_nvlamb, self.set_grad_none = int(bool(adam_w_mode)), use_nvlamb, set_grad_none
        defaults: Group = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        take_options(
            self,
            defaults,
            rounding_seed,
            clip_grad_norm=clip_grad_norm,
            store_param_remainders=store_param_remainders,
            stochastic_rounding=stochastic_rounding,
            exp_avg_dtype=exp_avg_dtype,
            exp_avg_sq_dtype=exp_avg_sq_dtype,
        )
        super().__init__(params, defaults)

    def step(self, closure: Closure = None, grad_scaler: Any = None, *, context: StepContext = PLAIN) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        return self._step(closure, context, grad_scaler)

    def _update(self, step: Step) -> None:
        self._update_by_norm(step, self._gradient_norm(step) if self.defaults["max_grad_norm"] else 0.0)

    def _gradient_norm(self, step: Step) -> Scalar:
        if step.clipping is not None:
            return step.clipping.norm * step.clipping.factor
        return scaling.total_norm([batch.lists for batch in step.batches], step.factor) if step.batches else 0.0

    def _update_by_norm(self, step: Step, norm: Scalar) -> None:
        counts, limit = self._count_step(step), self.defaults["max_grad_norm"] or 0.0
        for batch in step.batches:
            group = batch.group
            moments = Moments.of(
                group["betas"], counts[batch.number], group["bias_correction"], group["grad_averaging"]
            )
            options = (group["lr"], group["eps"], group["weight_decay"], bool(self.adam_w_mode), self.use_nvlamb)
            lamb(batch.lists, moments, *options, norm, limit, step.factor, step.skip, plan=step.plan)
