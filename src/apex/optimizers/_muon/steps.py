"""Muon's step, for FusedMuon and for what `apex.optimize` makes of torch.optim.Muon."""

from collections.abc import Sequence
from typing import Any

from apex._ops.updates.adam import adam
from apex._ops.updates.moments import Moments
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._muon.chunks import chunks_of, staged
from apex.optimizers._muon.matrices import check_shape, iteration_of
from apex.optimizers._options import Group
from apex.optimizers._step import Step

ADAMW: Group = {"betas": (0.9, 0.95), "eps": 1e-8, "bias_correction": True}


def uses_muon(group: Group) -> bool:
    return group.get("use_muon", True)


class MuonSteps(FusedOptimizer):
    process_group: Any = None  # of replicas that share the matrices out
    _kept_options = ("use_muon", "stacked", "transposed", "betas", "bias_correction")
    _has_wide_moments = True

    def _names_in(self, group: Group) -> Sequence[str]:
        return ("momentum_buffer",) if uses_muon(group) else ("exp_avg", "exp_avg_sq")

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if uses_muon(group):
            iteration_of(group)
            for p in group["params"]:
                check_shape(p, group, len(self.param_groups) - 1)

    def _update(self, step: Step) -> None:
        others = [batch for batch in step.batches if not uses_muon(batch.group)]
        matrices = [batch for batch in step.batches if uses_muon(batch.group)]
        stages = staged(chunks_of(matrices, self.process_group, self.tensor_group, self._caches.sharings))
        step.batches = others + [stage.batch for stage in stages]
        counts = self._count_step(step)
        for batch in others:
            group = ADAMW | batch.group
            moments = Moments.of(group["betas"], counts[batch.number], group["bias_correction"])
            options = group["lr"], group["eps"], group["weight_decay"], True
            adam(batch.lists, moments, *options, step.scale, step.skip, False, step.plan)
        for stage in stages:
            stage.add_update(step)
