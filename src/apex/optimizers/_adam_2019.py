"""The Adam of 2019, for both classes named FusedAdam."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from apex._ops import scaling
from apex._ops.clipping import clipped_factor
from apex._ops.updates.adam import adam_2019
from apex._ops.updates.moments import Moments
from apex.optimizers._batches import Rows
from apex.optimizers._counts import advance_counts
from apex.optimizers._step import Step


class Adam2019:
    """An update rule that counts steps for each parameter, and clips each group by its own norm."""

    def __init__(self, optimizer: Any, grad_norms: Any) -> None:
        self._optimizer, groups = optimizer, optimizer.param_groups
        self._norms = [None] * len(groups) if grad_norms is None else list(grad_norms)
        if len(self._norms) != len(groups):
            raise ValueError(f"grad_norms has {len(self._norms)} entries, but there are {len(groups)} groups.")

    def _labels(self, rows: Rows) -> Sequence[Hashable]:
        """Counts that live on the device are tensors, which parameters share and which hash by identity."""
        fallback = rows.group.get("step", 0)  # for state that the modern rule made
        is_new = rows.is_new or [False] * len(rows.states)
        return [state.get("step", 0 if new else fallback) for state, new in zip(rows.states, is_new)]

    def _update(self, step: Step) -> None:
        of_groups = [group.get("step") for group in self._optimizer.param_groups]
        counts = iter(advance_counts(step, self._optimizer.state, of_groups))
        for number, members in itertools.groupby(step.batches, lambda batch: batch.number):
            batches, group, factor = list(members), self._optimizer.param_groups[number], step.factor
            if (limit := group.get("max_grad_norm") or 0) > 0:
                given = self._norms[number]
                norm = scaling.total_norm([batch.lists for batch in batches]) if given is None else given
                factor = clipped_factor(factor, norm, limit)
            for batch in batches:
                moments = Moments.of(
                    group["betas"], next(counts), group["bias_correction"], True, group.get("maximize", False)
                )
                options = (group["lr"], group["eps"], group["weight_decay"], self._optimizer.eps_inside_sqrt)
                adam_2019(batch.lists, moments, *options, factor, step.skip, step.plan)
        for group in self._optimizer.param_groups:
            if "step" in group:  # the modern rule has run too, or a checkpoint brought its count
                step.plan.then(group.__setitem__, "step", step.advanced(group["step"], False))
