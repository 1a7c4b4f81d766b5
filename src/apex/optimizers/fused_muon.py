"""Muon, with AdamW for the parameters that are no hidden matrices."""

from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.context import PLAIN, StepContext
from apex.optimizers._base import Closure, Params
from apex.optimizers._modern_options import take_options
from apex.optimizers._muon.steps import ADAMW, MuonSteps, uses_muon
from apex.optimizers._options import Group
from apex.optimizers.fused_adam import FusedAdam


class FusedMuon(MuonSteps):
    """Muon (Jordan et al., 2024), with the arguments and the checkpoints of `torch.optim.Muon`.

        b ← momentum·b + (1 − momentum)·g,   u = (1 − momentum)·g + momentum·b if nesterov, else b
        X = u / max(‖u‖, eps),   ns_steps times:  X ← a·X + b·(X·Xᵀ)·X + c·(X·Xᵀ)²·X   for ns_coefficients (a, b, c)
        p ← p − lr·(r·X + weight_decay·p)

    r is √max(1, outputs/inputs) or, if `adjust_lr_fn` is "match_rms_adamw", 0.2·√max(outputs, inputs).

    `muon_param_groups` sorts a whole model into groups with these options:

    - `use_muon=False`: AdamW instead, with the group's `lr`, `weight_decay`, `betas` (0.9, 0.95) and `eps` (1e-8).
    - `stacked`: if true, a parameter is a stack of matrices in its last two dimensions. If false, it is one matrix
      with a row for each index of its first. Three dimensions need one or the other.
    - `transposed=True`: rows are inputs.

    The ranks of `process_group`, whose gradients must be the same, share the matrices out. A DTensor's ranks always
    do, and work on whole matrices. So do those of `tensor_group`, by default `apex.transformer`'s, for parameters that
    are marked `tensor_model_parallel`. The other keyword-only options are `FusedAdam`'s. `exp_avg_dtype` holds for b
    too, which is bfloat16 where that asks for 8 bits.

    >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
    >>> weight.grad = torch.tensor([[5.0, 0.0], [0.0, -0.5]])
    >>> FusedMuon([weight], lr=1.0).step()
    >>> weight.round().diagonal().tolist()
    [-1.0, 1.0]
    """

    _keeps_small_updates = FusedAdam._keeps_small_updates

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        process_group: Any = None,
        tensor_group: Any = None,
        capturable: bool = False,
        master_weights: bool = False,
        clip_grad_norm: float | None = None,
        store_param_remainders: bool = False,
        stochastic_rounding: bool = False,
        exp_avg_dtype: torch.dtype | None = None,
        exp_avg_sq_dtype: torch.dtype | None = None,
        rounding_seed: int = 0,
    ) -> None:
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        self.process_group, self.tensor_group, self.master_weights = process_group, tensor_group, master_weights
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
        super().__init__(params, defaults)

    def step(self, closure: Closure = None, grad_scaler: Any = None, *, context: StepContext = PLAIN) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        return self._step(closure, context, grad_scaler)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. One with `use_muon=False` gets AdamW's defaults."""
        if isinstance(param_group, dict) and not uses_muon(param_group):
            param_group.update(ADAMW | param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        """Without the process groups. A copy works on all matrices itself, with the same results."""
        return {**super().__getstate__(), "process_group": None, "tensor_group": None}
