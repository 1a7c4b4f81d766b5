"""Step counts for each parameter. Those that have had the same steps share one, and so one launch."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from apex.optimizers._step import Step


def advance_counts(step: Step, state: Any, others: Iterable[Any] = ()) -> list[Any]:
    """The new count of each batch, whose label is its old one. `others` are counts that the caller will advance."""
    _part_idle(step, state, [*[batch.label for batch in step.batches], *others])
    counts = [step.advanced(batch.label, batch.group.get("bias_correction", True)) for batch in step.batches]
    for batch, count in zip(step.batches, counts):
        step.plan.then(_store, state, batch.params, count)
    return counts


def _part_idle(step: Step, state: Any, counts: list[Any]) -> None:
    """A parameter without a gradient gets a copy of any count that is about to advance."""
    if advancing := {id(count): count for count in counts if isinstance(count, Tensor)}:
        active, copies = {id(p) for batch in step.batches for p in batch.params}, {}
        for p, entry in state.items():
            if id(p) not in active and isinstance(entry, dict) and (key := id(entry.get("step"))) in advancing:
                if key not in copies:
                    copies[key] = advancing[key].clone()
                step.plan.then(entry.__setitem__, "step", copies[key])


def _store(state: Any, params: list[Tensor], count: Any) -> None:
    for p in params:
        state[p]["step"] = count
