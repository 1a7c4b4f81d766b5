"""Muon's step, for FusedMuon and for what `apex.optimize` makes of torch.optim.Muon."""

from collections.abc import Sequence
from typing import Any

from apex._ops.updates.adam import adam
from apex._ops.updates.moments import Moments
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._muon.chunks import chunks_of, staged
from apex.optimizers._options import Group
from apex.optimizers._step import Step
from apex.optimizers._storage import Storage, chosen_storage


def uses_muon(group: Group) -> bool:
    return group.get("use_muon", True)


class MuonSteps(FusedOptimizer):
    process_group: Any = None  # of replicas that share the matrices out
    tensor_group: Any = None  # over which parameters with Megatron's tags are split, if not `apex.transformer`'s

    @property
    def _storage(self) -> Storage:
        return chosen_storage(self, has_wide_moments=True)

    def _names_in(self, group: Group) -> Sequence[str]:
        return ("momentum_buffer",) if uses_muon(group) else ("exp_avg", "exp_avg_sq")

    def _update(self, step: Step) -> None:
        others = [batch for batch in step.batches if not uses_muon(batch.group)]
        matrices = [batch for batch in step.batches if uses_muon(batch.group)]
        stages = staged(chunks_of(matrices, self.process_group, self.tensor_group, self._caches.sharings))
        step.batches = others + [stage.batch for stage in stages]
        counts = self._count_step(step)
        for batch in others:
            group = batch.group
            moments = Moments.of(group["betas"], counts[batch.number], group["bias_correction"])
            options = group["lr"], group["eps"], group["weight_decay"], True
            adam(batch.lists, moments, *options, step.scale, step.skip, False, step.plan)
        for stage in stages:
            stage.add_update(step)
