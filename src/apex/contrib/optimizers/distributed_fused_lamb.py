"""LAMB whose state is split over the ranks."""

import functools
from typing import Any

import torch
from torch import Tensor

from apex._ops import scaling
from apex._ops.clipping import clipped_factor
from apex._ops.multi_tensor import Columns, Plan, Scalar, TensorLists
from apex._ops.updates.lamb import lamb
from apex._ops.updates.moments import Moments
from apex._runtime import gate
from apex._runtime.torch_private import versions
from apex.contrib.optimizers._sharded.after_backward import AfterBackwardOptimizer
from apex.optimizers._base import Closure, Params
from apex.optimizers._options import Group

_BUFFER_ALIGNMENT = 64  # elements


class DistributedFusedLAMB(AfterBackwardOptimizer):
    """`apex.optimizers.FusedLAMB` on the mean of the ranks' gradients, with each rank holding a share of the state.

        g ← g/S · min(1, max_grad_norm / (G/S + 1e-6)),   G = ‖the mean gradients‖,   S = the loss scale

    S is `global_scale` if that has been set, or else the GradScaler's, or else 1. If G is not finite, a step changes
    nothing. Without `clip_after_ar`, each rank clips its own gradients instead, before they are averaged. A rate
    assigned or written to `_lr` holds for all groups. Do not wrap the model for data parallelism. The options from
    `overlap_reductions` on, other than `clip_after_ar`, are hints without effect.
    """

    _rule = "LAMB"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 0.0,
        adam_w_mode: bool = True,
        use_nvlamb: bool = False,
        step_supports_amp_scaling: bool = True,
        overlap_reductions: bool = True,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_chunks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        fused_norm: bool = False,
        e5m2_allgather: bool = False,
        verbose: bool = False,
        clip_after_ar: bool = True,
        full_ar: bool = False,
        set_param_views_to_flat_buffer: bool = False,
        skip_allgather: bool = False,
        fuse_scale: bool = False,
        param_order: Any = None,
        nccl_allgather_channels: int = 0,
    ) -> None:
        self._adam_w_mode, self._use_nvlamb, self._clip_after_ar = adam_w_mode, use_nvlamb, clip_after_ar
        self._step_supports_amp_scaling = step_supports_amp_scaling
        self._is_accumulation_step = self._has_broadcast = False
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        options = {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        super().__init__(params, {**defaults, **options}, averages=True)
        with torch.inference_mode(False):
            self._lr: Any = torch.full((1,), float(lr), dtype=torch.float32, device=self.device)
        self._untouched_lr = self._lr, versions([self._lr]), self._lr.clone()

    @property
    def L2_grad_norm(self) -> Tensor:
        """G, from the last `complete_reductions` or `step`. If each rank clips its own gradients, their norm."""
        return self._L2_grad_norm

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        """While true, `complete_reductions` communicates nothing."""
        self._is_accumulation_step = is_accumulation_step

    def complete_reductions(self) -> None:
        """Average the gradients that are in `.grad`, which keeps them, and measure G. `step` does it if need be."""
        if not self._is_accumulation_step:
            self._clip_and_reduce(self.global_scale)

    @gate.never_compiled
    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        """Update, unless G is not finite, and tell `grad_scaler` which it was."""
        loss = self._begin_step(closure)
        left = self._scale_left_by(grad_scaler) if self._global_scale is None else None
        scale = self.global_scale if left is None else left
        if (left is not None and not self._clip_after_ar) or not self._is_reduced():
            self._clip_and_reduce(scale)
        factor, limit = 1 / self._on_device(scale), self.defaults["max_grad_norm"]
        if limit and self._clip_after_ar:
            factor = clipped_factor(factor, self._L2_grad_norm, limit)
        self._update(functools.partial(self._plan_group, factor=factor), grad_scaler)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, for the same rank of a run with as many ranks."""
        saved: Any = super().state_dict()
        saved._metadata["lr"] = self._assigned_rate()
        return saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned on this rank. Load the model as well."""
        super().load_state_dict(state_dict)
        if "lr" in (about := getattr(state_dict, "_metadata", {})):
            self._restore_rate(about["lr"])

    @property
    def _model_params(self) -> list[Tensor]:
        return [p for p in self.parameters() if p.requires_grad]

    @functools.cached_property
    def _new_params(self) -> Tensor:
        """Room into which MLPerf's BERT moves the parameters. A step writes through them, wherever they lie."""
        params = self._model_params
        size = sum(p.numel() + -p.numel() % _BUFFER_ALIGNMENT for p in params)
        return params[0].new_zeros(size) if params else torch.zeros(0, device=self.device)

    def _lazy_init_stage1(self) -> None:
        """Broadcast again, once, for weights that only the first rank has loaded since construction."""
        if not (self._has_broadcast or self._buckets):
            self._broadcast_params()
        self._has_broadcast = True

    def _lazy_init_stage2(self) -> None:
        """Copy the masters from the model, once."""
        self._init_trainable()

    @torch.no_grad()
    def _clip_and_reduce(self, scale: Scalar) -> None:
        if self._clip_after_ar or not (limit := self.defaults["max_grad_norm"]):
            self._reduce()
            return
        norm = scaling.norms(TensorLists([self._grads()])).total.to(self.device)
        # An infinite norm must reach the other ranks, so it may not turn finite gradients into zeros.
        self._reduce(((self._on_device(scale) * limit / (norm + 1e-6)).clamp(max=1.0) + (norm - norm))[0])
        self._L2_grad_norm = norm

    def _rate_of(self, group: dict[str, Any]) -> Scalar:
        untouched, version, value = self._untouched_lr
        if self._lr is not untouched or versions([untouched]) != version:
            return self._lr
        return torch.where(untouched == value, group["lr"], untouched)  # a write through `.data` is not counted

    def _assigned_rate(self) -> float | None:
        """What the caller has put into `_lr`, if anything."""
        untouched, version, value = self._untouched_lr
        is_assigned = self._lr is not untouched or versions([untouched]) != version or bool(untouched != value)
        return float(self._lr) if is_assigned else None

    def _restore_rate(self, rate: float | None) -> None:
        own, _, value = self._untouched_lr
        if rate is None:
            self._lr = own.copy_(value)
            self._untouched_lr = own, versions([own]), value
        elif self._assigned_rate() != rate:
            self._lr = own.fill_(rate)

    def _plan_group(self, group: Group, columns: Columns, plan: Plan, factor: Scalar) -> None:
        moments = Moments.of(group["betas"], self._step, group["bias_correction"], group["grad_averaging"])
        options = (self._rate_of(group), group["eps"], group["weight_decay"], self._adam_w_mode, self._use_nvlamb)
        lamb(self._as_wholes(columns), moments, *options, 0.0, 0.0, factor, self._overflow_buf, plan=plan)
