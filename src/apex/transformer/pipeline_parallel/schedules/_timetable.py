"""When each rank runs which step, and what it receives in between. Arithmetic only.

A schedule gives each rank a list of turns. Playing all ranks' turns through, each as soon as its inputs exist, puts
them on one clock. After every tick a rank sends what it has just made, and receives what its neighbours have. So each
send meets its receive in the same tick, and no backend can deadlock, however little it buffers.
"""

import functools
from collections import deque
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple


class Step(NamedTuple):
    """The forward or backward of one microbatch through one chunk."""

    is_backward: bool
    chunk: int
    microbatch: int


Turn = tuple[Step, ...]


class Tick(NamedTuple):
    """The steps that a rank runs, and the later steps whose inputs it then receives."""

    steps: Turn
    arrivals: tuple[Step, ...]


def check_interleaving(microbatches: int, ranks: int) -> None:
    if microbatches % ranks:
        raise RuntimeError(
            f"the number of microbatches ({microbatches}) is not divisible by the pipeline parallel size ({ranks}), "
            "as interleaving needs."
        )


@dataclass(frozen=True)
class Schedule:
    """1F1B, or its interleaved form, in which chunk c of rank p is stage c·ranks + p."""

    ranks: int
    microbatches: int
    forward_only: bool
    chunks: int = 1
    is_interleaved: bool = False

    def __post_init__(self) -> None:
        if self.microbatches < 1:
            raise RuntimeError(f"there are {self.microbatches} microbatches. Make the global batch larger.")
        if self.is_interleaved:
            check_interleaving(self.microbatches, self.ranks)

    def warm_up(self, rank: int) -> int:
        """How many forwards `rank` runs before it starts to alternate."""
        later_ranks, forwards = self.ranks - rank - 1, self.microbatches * self.chunks
        if not self.is_interleaved:
            return min(later_ranks, forwards)
        if self.microbatches == self.ranks:
            return forwards
        return min(2 * later_ranks + (self.chunks - 1) * self.ranks, forwards)

    def turns(self, rank: int) -> list[Turn]:
        forwards = [
            Step(False, chunk, microbatch)
            for first in range(0, self.microbatches, self.ranks)
            for chunk in range(self.chunks)
            for microbatch in range(first, min(first + self.ranks, self.microbatches))
        ]
        if self.forward_only:
            return [(step,) for step in forwards]
        backwards = [Step(True, self.chunks - 1 - step.chunk, step.microbatch) for step in forwards]
        warm_up = self.warm_up(rank)
        pairs = zip_longest(forwards[warm_up:], backwards)
        turns = [(step,) for step in forwards[:warm_up]] + [tuple(filter(None, pair)) for pair in pairs]
        # Interleaved ranks form a ring. If some ran a forward while others ran a backward, which takes twice as long,
        # all would go at the slower pace, so there a turn holds one of each. 1F1B has no slack to delay a send.
        return turns if self.is_interleaved else [(step,) for turn in turns for step in turn]

    def neighbour(self, rank: int, step: Step, direction: int) -> tuple[int, Step] | None:
        """The rank and step that take the result of `step` (direction 1) or that make its input (direction −1)."""
        stage = step.chunk * self.ranks + rank + (-direction if step.is_backward else direction)
        if not 0 <= stage < self.ranks * self.chunks:
            return None
        return stage % self.ranks, Step(step.is_backward, stage // self.ranks, step.microbatch)


@functools.lru_cache(maxsize=16)
def timetable(schedule: Schedule, own_rank: int) -> tuple[Tick, ...]:
    """The ticks in which `own_rank` runs or receives something."""
    waiting = [deque(schedule.turns(rank)) for rank in range(schedule.ranks)]
    arrived: set[tuple[int, Step]] = set()
    ticks = []

    def is_ready(rank: int, turn: Turn) -> bool:
        return all((rank, step) in arrived or schedule.neighbour(rank, step, -1) is None for step in turn)

    while any(waiting):
        running = {rank: turns.popleft() for rank, turns in enumerate(waiting) if turns and is_ready(rank, turns[0])}
        if not running:
            raise RuntimeError(f"the ranks of {schedule} would wait for each other for ever.")
        steps = [(rank, step) for rank, turn in running.items() for step in turn]
        deliveries = [found for rank, step in steps if (found := schedule.neighbour(rank, step, 1))]
        arrived.difference_update(steps)
        arrived.update(deliveries)
        ticks.append(Tick(running.get(own_rank, ()), tuple(step for rank, step in deliveries if rank == own_rank)))
    return tuple(tick for tick in ticks if tick.steps or tick.arrivals)
