"""The sharded Adam of 2020, which DistributedFusedAdamV2 and V3 both are."""

import functools
from typing import Any

from apex._ops.clipping import clipped_factor
from apex._ops.multi_tensor import Columns, Plan, Scalar, TensorLists
from apex._ops.updates.adam import adam_2019
from apex._ops.updates.moments import Moments
from apex._runtime import gate
from apex.contrib.optimizers._sharded.after_backward import AfterBackwardOptimizer
from apex.optimizers._base import Closure, Params
from apex.optimizers._options import Group, check_options


class Adam2020(AfterBackwardOptimizer):
    """`contrib.optimizers.FusedAdam` on the ranks' gradients, with each rank holding a share of the state.

        g ← g/S · min(1, max_grad_norm / (G/S + 1e-6)),   G = ‖the reduced gradients‖,   S = the loss scale

    They are averaged with `predivide`, and summed otherwise. S is `global_scale`, times a GradScaler's if there is one.
    If G is not finite, a step changes nothing. Do not wrap the model for data parallelism. `amp_scale_adjustment` has
    no effect, nor have the options from `overlap_reductions` on, other than `compute_L2_grad_norm` and `predivide`.
    """

    _rule = "Adam"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
        overlap_reductions: bool = True,
        full_pipeline: bool = True,
        compute_L2_grad_norm: bool = False,
        distributed_weight_update: int = 0,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        revert_method: int = 1,
        flat_mt: bool = False,
        dwu_num_chunks: int = 4,
        predivide: bool = True,
        e5m2_allgather: bool = False,
        do_not_flatten_model: bool = False,
    ) -> None:
        check_options({"amsgrad": amsgrad})
        if use_mt:
            raise RuntimeError("use_mt=True is not supported. Leave it out: all tensors are updated at once anyway.")
        self.eps_inside_sqrt, self._shows_norm = eps_inside_sqrt, compute_L2_grad_norm
        self._was_skipped: Any = False  # the last step, as a tensor
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        options = {"weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        super().__init__(params, {**defaults, **options}, averages=bool(predivide))

    def complete_reductions(self) -> None:
        """Reduce the gradients that are in `.grad`, which keeps them, and measure G. `step` does it if need be."""
        self._reduce()

    @gate.never_compiled
    def step(self, closure: Closure = None, skip_overflow_check: bool = False, *, grad_scaler: Any = None) -> Any:
        """Update, unless G is not finite, whatever `skip_overflow_check` says, and tell `grad_scaler` which it was."""
        loss = self._begin_step(closure)
        if not self._is_reduced():
            self._reduce()
        was_skipped = self._overflow_buf.clone()
        scale = self._on_device(self.global_scale)
        if (left := self._scale_left_by(grad_scaler)) is not None:
            scale = scale * self._on_device(left)
        self._update(functools.partial(self._plan_group, factor=1 / scale), grad_scaler)
        self._was_skipped = was_skipped
        return loss

    def _plan_group(self, group: Group, columns: Columns, plan: Plan, factor: Scalar) -> None:
        if (limit := group["max_grad_norm"] or 0) > 0:
            factor = clipped_factor(factor, self._L2_grad_norm, limit)
        moments = Moments.of(group["betas"], self._step, group["bias_correction"])
        options = (group["lr"], group["eps"], group["weight_decay"], self.eps_inside_sqrt)
        adam_2019(TensorLists(columns), moments, *options, factor, self._overflow_buf, plan)
