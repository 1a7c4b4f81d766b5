"""Whether a profiler runs, and its quickest kind of range."""

from collections.abc import Callable
from typing import Any

import torch

from apex._runtime.torch_private.lookup import find

# On this thread. Where nothing tells, a range too many does no harm.
is_profiled: Callable[[], bool] = find("autograd._profiler_enabled", otherwise=lambda: True)


class _AskingEachTime:
    @property
    def _is_profiler_enabled(self) -> bool:
        return is_profiled()


# `profiler._is_profiler_enabled` tells of any thread. Launches read it, as Inductor's do: no call is as cheap.
profiler: Any = _AskingEachTime() if find("autograd.profiler._is_profiler_enabled") is None else torch.autograd.profiler

# (name, arguments, keywords) -> a context manager. The public range keeps only the name, so it has a time but no cost.
operator_range: Callable[[str, list[Any], dict[str, Any]], Any] = find(
    "_C._profiler._RecordFunctionFast", otherwise=lambda name, *_: torch.profiler.record_function(name)
)
