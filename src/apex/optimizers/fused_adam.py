"""Adam and AdamW."""

import warnings
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.checkpoints import MASTER
from apex._mixed_precision.context import PLAIN, StepContext
from apex._ops.updates.adam import adam, multi_tensor_adam
from apex._ops.updates.moments import Moments
from apex.optimizers._adam_2019 import Adam2019
from apex.optimizers._base import Closure, FusedOptimizer, Params
from apex.optimizers._interface_2019 import given_to, with_scale
from apex.optimizers._modern_options import take_options
from apex.optimizers._options import Group, check_options
from apex.optimizers._step import Step


class FusedAdam(FusedOptimizer):
    """AdamW (Loshchilov and Hutter, 2019) or, without `adam_w_mode`, Adam (Kingma and Ba, 2015).

        m ← β1·m + (1 − β1)·g,   v ← β2·v + (1 − β2)·g²,   c = 1 − β^step
        p ← p − lr·((m/c1) / (√(v/c2) + eps) + weight_decay·p)

    Without `adam_w_mode`, weight_decay·p joins g instead. The moments are float32. `capturable` keeps each group's
    `lr` and `step` on the device, for CUDA graphs and GradScaler. `master_weights` runs the rule on float32 copies of
    16-bit parameters. Giving `eps_inside_sqrt` or `max_grad_norm` selects the rule of `contrib.optimizers.FusedAdam`.
    `maximize` follows −g. `fused` and `foreach` are taken as `torch.optim.AdamW` takes them, and have no effect.

    `clip_grad_norm` clips all gradients to that norm without rewriting them, leaves the norm in `grad_norm`, and skips
    a step whose norm is not finite. For bfloat16 weights, `store_param_remainders` keeps the low halves of float32
    masters, and `stochastic_rounding` rounds without bias instead. Moments whose `exp_avg_dtype` or `exp_avg_sq_dtype`
    is bfloat16, or uint8 for 8 bits, are rounded that way too. The noise depends on `rounding_seed`, the step and the
    element alone.

    >>> weight = torch.nn.Parameter(torch.ones(1))
    >>> weight.grad = torch.tensor([3.0])
    >>> FusedAdam([weight], lr=0.25).step()
    >>> round(weight.item(), 4)
    0.75
    """

    multi_tensor_adam = staticmethod(multi_tensor_adam)  # for subclasses that call it themselves
    eps_inside_sqrt = store_param_remainders = stochastic_rounding = False
    exp_avg_dtype: torch.dtype | None = None
    exp_avg_sq_dtype: torch.dtype | None = None
    _state_names = ("exp_avg", "exp_avg_sq")
    _has_wide_moments = True
    _may_maximize = True
    _keeps_small_updates = (
        "Pass master_weights=True or, for bfloat16, store_param_remainders=True or stochastic_rounding=True."
    )

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        eps_inside_sqrt: bool | None = None,
        max_grad_norm: float | None = None,
        clip_grad_norm: float | None = None,
        store_param_remainders: bool = False,
        stochastic_rounding: bool = False,
        exp_avg_dtype: torch.dtype | None = None,
        exp_avg_sq_dtype: torch.dtype | None = None,
        rounding_seed: int = 0,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        check_options({"amsgrad": amsgrad})
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults["weight_decay"] = weight_decay
        if maximize:
            defaults["maximize"] = True
        self._is_2019 = eps_inside_sqrt is not None or max_grad_norm is not None
        if self._is_2019:
            defaults["max_grad_norm"] = max_grad_norm or 0.0
        self.adam_w_mode, self.eps_inside_sqrt = int(bool(adam_w_mode)), bool(eps_inside_sqrt)
        self.set_grad_none, self.master_weights = set_grad_none, master_weights
        self.capturable = self._step_supports_amp_scaling = capturable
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
        if self._is_2019:
            self._check_suits_2019()
        if max_grad_norm is not None and eps_inside_sqrt is None:
            warnings.warn(
                "max_grad_norm selects FusedAdam's rule of 2019, which clips each group by itself, ignores adam_w_mode "
                "and corrects the bias differently. To clip under today's rule, pass clip_grad_norm instead. To keep "
                "the old rule without this warning, pass eps_inside_sqrt=False as well.",
                stacklevel=2,
            )
        super().__init__(params, defaults)

    def step(
        self,
        closure: Closure = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Any = None,
        grad_norms: Any = None,
        grad_scaler: Any = None,
        *,
        context: StepContext = PLAIN,
    ) -> Any:
        """Update every parameter that has a gradient. Any of the four middle arguments selects the rule of 2019."""
        if self._is_2019 or not (grads is output_params is scale is grad_norms is None):
            self._check_suits_2019()
            rule = Adam2019(self, grad_norms)
            return self._step(
                closure, with_scale(context, scale), grad_scaler, given_to(self, grads, output_params), rule
            )
        return self._step(closure, context, grad_scaler)

    @property
    def param_groups_master(self) -> list[Group]:
        """The weights that the rule runs on, group by group: None without `master_weights`."""
        if not self.master_weights:
            return [{"params": [None] * len(group["params"])} for group in self.param_groups]
        params = [p for group in self.param_groups for p in group["params"] if p.dtype in self._storage.weights.dtypes]
        for p in params:
            if MASTER not in self.state.get(p, ()) and p not in self._early_masters:
                self._early_masters[p] = self._storage.new(p, MASTER)
        found = self._shown_masters()
        return [{"params": [found.get(p, p.detach()) for p in group["params"]]} for group in self.param_groups]

    def _update(self, step: Step) -> None:
        counts = self._count_step(step)
        for batch in step.batches:
            group = batch.group
            moments = Moments.of(
                group["betas"], counts[batch.number], group["bias_correction"], True, group.get("maximize", False)
            )
            options = (group["lr"], group["eps"], group["weight_decay"], bool(self.adam_w_mode))
            adam(batch.lists, moments, *options, step.scale, step.skip, step.clipping is None, step.plan)

    def _check_suits_2019(self) -> None:
        names = ("clip_limit", "store_param_remainders", "stochastic_rounding", "exp_avg_dtype", "exp_avg_sq_dtype")
        if name := next((name for name in names if getattr(self, name)), None):
            raise ValueError(
                f"{name.replace('clip_limit', 'clip_grad_norm')} cannot be used with the interface of 2019: "
                "eps_inside_sqrt, max_grad_norm, and the grads, output_params, scale and grad_norms of step()."
            )

    def _read_group(self, group: Group, states: dict[Tensor, dict[str, Any]]) -> None:
        super()._read_group(group, states)
        if not self._is_2019:
            for state in states.values():
                if state.get("step", -1) == group.get("step"):
                    del state["step"]
