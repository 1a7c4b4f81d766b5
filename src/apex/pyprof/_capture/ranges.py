"""Ranges in a trace, and the replacements that hold only during a capture."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from apex._runtime.torch_private.profiling import profiler
from apex.pyprof._range_names import encode


def is_profiling() -> bool:
    """Whether a profiler runs, on any thread. False in code that is being compiled, which must not depend on it."""
    return not torch.compiler.is_compiling() and profiler._is_profiler_enabled


def named_range(name: str) -> Any:
    return torch.profiler.record_function(encode(name))


class OpenRange:
    """A range that is not tied to a `with` block. It may outlast a window of the profiler, or begin before one."""

    def __init__(self, name: str) -> None:
        self._name, self._record = name, contextlib.ExitStack()
        self.open()

    def open(self) -> None:
        self.close()
        if is_profiling():
            self._record.enter_context(named_range(self._name))

    def close(self) -> None:
        self._record.close()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
