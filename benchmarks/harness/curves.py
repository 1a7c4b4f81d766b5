"""Training runs that are compared by their validation loss. They are not timed, so they share the GPU."""

import collections
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from benchmarks.harness.results import Figures, Results
from benchmarks.harness.turns import Job, in_turns

Curve = list[tuple[int, float]]  # steps, and the validation loss after them


def train_side_by_side(
    results: Results, train: Callable[..., Figures], seeds: Mapping[str, Sequence[int]], *arguments: Any, gib: float
) -> None:
    """`train(name, seed, *arguments)` gives a run's figures, with its `curve`, in at most `gib` of the card."""
    chosen, finals = results.chosen(seeds), collections.defaultdict(list)
    jobs = [Job(_work, (train, name, seed, *arguments), gib) for name in chosen for seed in chosen[name]]
    for name, seed, figures in in_turns(jobs):
        finals[name].append(loss := figures["curve"][-1][1])
        results.add(name, {f"seed {seed}": {"loss": loss, **figures}, "mean": statistics.mean(finals[name])})


def compare(results: Results, name: str, other: str) -> float | None:
    """Record by what share `name` ends above `other`, in the mean over the seeds that both have."""
    ours, theirs = results.cases.get(name, {}), results.cases.get(other, {})
    if not (seeds := [key for key in ours if key.startswith("seed") and key in theirs]):
        return None
    above = sum(ours[seed]["loss"] for seed in seeds) / sum(theirs[seed]["loss"] for seed in seeds) - 1
    results.add(name, {"against": other, "above": above})
    return above


def _work(train: Callable[..., Figures], name: str, seed: int, *arguments: Any) -> Iterator[Any]:
    yield name, seed, train(name, seed, *arguments)
