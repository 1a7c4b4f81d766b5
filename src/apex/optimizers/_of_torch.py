"""What `apex.optimize` makes of torch.optim's Adam, AdamW, SGD and Muon: their results, on our fused step.

Instances get these classes in the place of their own. Pickles name them.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.updates.adam import adam
from apex._ops.updates.moments import Moments
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._batches import Rows
from apex.optimizers._counts import advance_counts
from apex.optimizers._muon.steps import MuonSteps
from apex.optimizers._options import Group
from apex.optimizers._step import Step
from apex.optimizers._storage.dithered import add_noise
from apex.optimizers.fused_sgd import FusedSGD, add_updates

_KEEPS_SMALL_UPDATES = 'Pass precision="bf16" to apex.optimize.'


class Adam(FusedOptimizer, torch.optim.Adam):
    _state_names, _may_maximize, _keeps_small_updates = ("exp_avg", "exp_avg_sq"), True, _KEEPS_SMALL_UPDATES
    _has_wide_moments = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super(FusedOptimizer, self).__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch would give each parameter a count of its own."""
        counts = [(entry, entry["step"]) for entry in state["state"].values() if "step" in entry]
        super().__setstate__(state)
        for entry, count in counts:
            entry["step"] = count

    def _labels(self, rows: Rows) -> Sequence[Hashable]:
        counts = [state.get("step", 0) for state in rows.states]
        if not rows.group.get("capturable"):
            return counts
        device = self._device_of(rows.group)
        placed = {n: torch.full((), n, dtype=torch.int32, device=device) for n in set(counts) if type(n) is int}
        return [placed.get(count, count) for count in counts]

    def _update(self, step: Step) -> None:
        counts = advance_counts(step, self.state)
        if step.storage.dithered:
            add_noise(step.batches, step.storage.dithered, counts, self._caches.tables)
        for batch, count in zip(step.batches, counts):
            group = batch.group
            moments = Moments.of(group["betas"], count, True, True, group["maximize"])
            options = group["lr"], group["eps"], group["weight_decay"], group["decoupled_weight_decay"]
            adam(batch.lists, moments, *options, step.scale, step.skip, step.clipping is None, step.plan)

    def _finish_saving(self, saved: dict[str, Any]) -> None:
        """Counts are tensors in PyTorch's checkpoints, and a distributed one loads only into its like."""
        super()._finish_saving(saved)
        for key, entry in saved["state"].items():
            if "step" in entry:
                saved["state"][key] = {**entry, "step": torch.tensor(entry["step"], dtype=torch.float32, device="cpu")}

    def _read_group(self, group: Group, states: dict[Tensor, dict[str, Any]]) -> None:
        """FusedAdam counts steps in the group."""
        if (count := group.pop("step", None)) is not None:
            for state in states.values():
                state.setdefault("step", count)


class AdamW(Adam, torch.optim.AdamW):
    pass


class SGD(FusedOptimizer, torch.optim.SGD):
    _may_maximize, _keeps_small_updates = True, _KEEPS_SMALL_UPDATES
    _names_in, _labels = FusedSGD._names_in, FusedSGD._labels

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super(FusedOptimizer, self).__init__(*args, **kwargs)

    def _update(self, step: Step) -> None:
        add_updates(step, step.factor, wd_after_momentum=False)


FUSED: dict[type, type[FusedOptimizer]] = {torch.optim.Adam: Adam, torch.optim.AdamW: AdamW, torch.optim.SGD: SGD}

if hasattr(torch.optim, "Muon"):  # since PyTorch 2.9

    class Muon(MuonSteps, torch.optim.Muon):
        _keeps_small_updates = _KEEPS_SMALL_UPDATES

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super(FusedOptimizer, self).__init__(*args, **kwargs)

    FUSED[torch.optim.Muon] = Muon
