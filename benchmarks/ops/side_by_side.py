"""Many cases of single operations. Worker processes compile them side by side, and then take turns on the GPU.

A case is a builder and its arguments. As in speed.py, a builder gives an implementation's step and a number of bytes.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo

from benchmarks.harness.results import Figures, Results, attempt, figure, over_best_peer
from benchmarks.harness.timing import copy_bandwidth, measure
from benchmarks.harness.turns import TURN, Job, in_turns

Steps = dict[str, Callable[[], Any]]
MOST_WORKERS = 14

logging.disable(logging.WARNING)  # Liger lists every backend that it lacks


def device_times(steps: Steps) -> Figures:
    times = {impl: measure(step, rounds=5, calls=1) for impl, step in steps.items()}
    return {impl: {"gpu": found["gpu"], "host": found["host"]} for impl, found in times.items()}


def side_by_side(
    cases: Mapping[str, tuple[Any, ...]], impls: Sequence[str], time: Callable[[Steps], Figures] = device_times
) -> Iterator[tuple[str, Figures]]:
    """Each case's name, and for each implementation what `time` finds and the builder's `bytes`."""
    listed, count = list(cases.items()), min(len(cases), os.cpu_count(), MOST_WORKERS)
    return in_turns([Job(_work, (dict(listed[i::count]), impls, time)) for i in range(count)])


def over_floor(figures: Figures, bandwidth: float) -> Figures:
    """Where the bytes are the least that the operation must move."""
    floor = {}
    for found in figures.values():
        if isinstance(found, dict):
            least = found.pop("bytes") / bandwidth
            found["over_floor"], floor = round(found["gpu"] / least, 3), {"floor": round(least, 1)}
    return floor | figures


def near_the_floor(results: Results, cases: Mapping[str, Any], impls: Sequence[str], target: float) -> None:
    """Record the cases. Our device time may be `target` of the floor, and no peer may be ahead."""
    bandwidth = copy_bandwidth(results)
    for name, figures in side_by_side(results.chosen(cases), impls):
        results.add(name, over_floor(figures, bandwidth))
        results.hold(name, "device time over the floor", figure(figures, "apex", "over_floor"), target)
        results.hold(name, "device time over the fastest peer's", over_best_peer(figures, "gpu"), 1)


def _prepare(impl: str, builder: Callable[..., Any], *arguments: Any) -> tuple[Callable[[], Any], int] | None:
    with mock.patch.object(torch._dynamo, "reset"):  # which would discard the earlier cases
        made = builder(impl, *arguments)
    if made:
        made[0]()
    torch.cuda.empty_cache()
    return made


def _work(cases: Mapping[str, Any], impls: Sequence[str], time: Callable[[Steps], Figures]) -> Iterator[Any]:
    torch._dynamo.config.recompile_limit = 2 * len(cases) + 8
    prepared = {
        name: {impl: made for impl in impls if (made := attempt(_prepare, impl, *case, is_peer=impl != "apex"))}
        for name, case in cases.items()
    }
    yield TURN
    for name, row in prepared.items():
        times = time({impl: made[0] for impl, made in row.items() if not isinstance(made, str)})
        yield name, row | {impl: found | {"bytes": row[impl][1]} for impl, found in times.items()}
