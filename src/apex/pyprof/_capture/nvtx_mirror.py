"""Repeats NVTX ranges as the profiler's own, since its trace does not hold them."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from apex.pyprof._capture.ranges import OpenRange


class _Pushed(threading.local):
    def __init__(self) -> None:
        self.ranges: list[OpenRange] = []


class _Mirror:
    """Stands for the binding behind `torch.cuda.nvtx`, so it also serves functions that were imported by name."""

    def __init__(self, binding: Any) -> None:
        self.binding, self.users = binding, 0
        self.pushed, self._numbers = _Pushed(), itertools.count(1)
        self._started: dict[int, tuple[OpenRange, int | None]] = {}
        self._has_nvtx = torch.version.cuda is not None or torch.version.hip is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.binding, name) if self._has_nvtx else lambda *arguments: None

    def rangePushA(self, message: str) -> int:
        depth = self.binding.rangePushA(message) if self._has_nvtx else len(self.pushed.ranges)
        self.pushed.ranges.append(OpenRange(str(message)))
        return depth

    def rangePop(self) -> int:
        if self.pushed.ranges:
            self.pushed.ranges.pop().close()
        return self.binding.rangePop() if self._has_nvtx else len(self.pushed.ranges)

    def rangeStartA(self, message: str) -> int:
        number = next(self._numbers)  # NVTX's own are all alike unless one of NVIDIA's tools is attached
        self._started[number] = OpenRange(str(message)), self.binding.rangeStartA(message) if self._has_nvtx else None
        return number

    def rangeEnd(self, number: int) -> None:
        started, native = self._started.pop(number, (None, number))
        if started is not None:
            started.close()
        if self._has_nvtx:
            self.binding.rangeEnd(native)


_nvtx: Any = torch.cuda.nvtx


def mirror_nvtx() -> _Mirror:
    """Put the mirror in place, and count one more user of it."""
    if not isinstance(_nvtx._nvtx, _Mirror):
        _nvtx._nvtx = _Mirror(_nvtx._nvtx)
    _nvtx._nvtx.users += 1
    return _nvtx._nvtx


@contextlib.contextmanager
def mirrored_nvtx() -> Iterator[list[OpenRange]]:
    """Gives this thread's stack of pushed ranges."""
    mirror = mirror_nvtx()
    try:
        yield mirror.pushed.ranges
    finally:
        mirror.users -= 1
        if not mirror.users:
            _nvtx._nvtx = mirror.binding
