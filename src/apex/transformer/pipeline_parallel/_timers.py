"""Named stopwatches that wait for the device."""

import time
from collections.abc import Iterable
from typing import Any

import torch

from apex.transformer.pipeline_parallel._printing import print_rank_last


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class _Timer:
    def __init__(self, name: str) -> None:
        self.name = name
        self.reset()

    def reset(self) -> None:
        self._total = 0.0
        self._started_at: float | None = None

    def start(self) -> None:
        if self._started_at is not None:
            raise AssertionError(f"timer {self.name!r} is running already.")
        self._started_at = _now()

    def stop(self) -> None:
        if self._started_at is None:
            raise AssertionError(f"timer {self.name!r} is not running.")
        self._total += _now() - self._started_at
        self._started_at = None

    def elapsed(self, reset: bool = True) -> float:
        """The seconds so far. A running timer goes on running."""
        if self._started_at is not None:
            self.stop()
            self.start()
        total = self._total
        if reset:
            self._total = 0.0
        return total


class _Timers:
    def __init__(self) -> None:
        self.timers: dict[str, _Timer] = {}

    def __call__(self, name: str) -> _Timer:
        return self.timers.setdefault(name, _Timer(name))

    def write(
        self, names: Iterable[str], writer: Any, iteration: int, normalizer: float = 1.0, reset: bool = False
    ) -> None:
        """Give a TensorBoard writer the seconds of each timer, divided by `normalizer`."""
        for name, seconds in self._read(names, normalizer, reset):
            writer.add_scalar(f"{name}-time", seconds, iteration)

    def log(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True) -> None:
        """Print them in milliseconds, on the last rank."""
        readings = [f"{name}: {1000 * seconds:.2f}" for name, seconds in self._read(names, normalizer, reset)]
        print_rank_last(" | ".join(["time (ms)", *readings]))

    def _read(self, names: Iterable[str], normalizer: float, reset: bool) -> list[tuple[str, float]]:
        if normalizer <= 0:
            raise AssertionError(f"normalizer is {normalizer}, but must be positive.")
        names = list(names)
        if unknown := [name for name in names if name not in self.timers]:
            raise KeyError(f"there is no timer named {unknown[0]!r}, only {list(self.timers)}.")
        return [(name, self.timers[name].elapsed(reset) / normalizer) for name in names]
