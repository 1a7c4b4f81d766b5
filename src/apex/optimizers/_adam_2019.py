"""The Adam of 2019, which `apex.optimizers.FusedAdam` and its namesake in contrib both offer."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from apex._ops import scaling
from apex._ops.clipping import clipped_factor
from apex._ops.multi_tensor import Scalar
from apex._ops.updates.adam import adam_2019
from apex._ops.updates.moments import Moments
from apex.optimizers._base import Closure, FusedOptimizer, Step
from apex.optimizers._batches import Batch, Rows


class Adam2019(FusedOptimizer):
    """Counts steps for each parameter, and clips each group by its own norm."""

    _state_names = ("exp_avg", "exp_avg_sq")
    eps_inside_sqrt = False

    def _step_2019(
        self, closure: Closure, grads: Any, output_params: Any, scale: Any, grad_norms: Any, grad_scaler: Any = None
    ) -> Any:
        norms = [None] * len(self.param_groups) if grad_norms is None else list(grad_norms)
        if len(norms) != len(self.param_groups):
            raise ValueError(f"grad_norms has {len(norms)} entries, but there are {len(self.param_groups)} groups.")
        inverse = 1.0 if scale is None else 1 / scale
        norm_of = {id(group): norm for group, norm in zip(self.param_groups, norms)}

        def update(step: Step) -> None:
            by_group: dict[int, list[Batch]] = {}
            for batch in step.batches:
                by_group.setdefault(id(batch.group), []).append(batch)
            for key, batches in by_group.items():
                self._update_2019(batches, inverse * step.factor, norm_of[key], step.skip)
            for group in self.param_groups:
                if "step" in group:  # the modern rule has run too, or a checkpoint brought its count
                    group["step"] = self._advanced(group["step"], step.skip, group)

        return self._step(closure, grad_scaler, grads, output_params, update, self._by_step_count)

    def _by_step_count(self, rows: Rows) -> Sequence[Hashable]:
        """Counts that live on the device are tensors, which parameters share and which hash by identity."""
        fallback = rows.group.get("step", 0)  # for state that the modern rule made
        is_new = rows.is_new or [False] * len(rows.states)
        return [state.get("step", 0 if new else fallback) for state, new in zip(rows.states, is_new)]

    def _update_2019(self, batches: list[Batch], factor: Scalar, norm: Any, skip: Tensor | None) -> None:
        group = batches[0].group
        if (limit := group.get("max_grad_norm") or 0) > 0:
            norm = scaling.total_norm([batch.lists for batch in batches]) if norm is None else norm
            factor = clipped_factor(factor, norm, limit)
        for batch in batches:
            count = self._advanced(batch.label, skip, group, is_shared=True)
            for p in batch.params:
                self.state[p]["step"] = count
            moments = Moments.of(group["betas"], count, group["bias_correction"])
            options = (group["lr"], group["eps"], group["weight_decay"], self.eps_inside_sqrt)
            adam_2019(batch.lists, moments, *options, factor, skip)
