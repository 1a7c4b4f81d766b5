"""Whether a profiler runs, and its quickest kind of range."""

from collections.abc import Callable
from typing import Any

import torch

from apex._runtime.torch_private.lookup import find

_asks = find("autograd._profiler_enabled")
_has_switch = find("autograd.profiler._is_profiler_enabled") is not None
CAN_TELL = _has_switch or _asks is not None

# On this thread. Where nothing tells, a range too many does no harm.
is_profiled: Callable[[], bool] = _asks or (lambda: True)


class _AskingEachTime:
    @property
    def _is_profiler_enabled(self) -> bool:
        return is_profiled()


# `profiler._is_profiler_enabled` tells of any thread. Launches read it, as Inductor's do: no call is as cheap.
profiler: Any = torch.autograd.profiler if _has_switch else _AskingEachTime()

# (name, arguments, keywords) -> a context manager. The public range keeps only the name, so it has a time but no cost.
operator_range: Callable[[str, list[Any], dict[str, Any]], Any] = find(
    "_C._profiler._RecordFunctionFast", otherwise=lambda name, *_: torch.profiler.record_function(name)
)
