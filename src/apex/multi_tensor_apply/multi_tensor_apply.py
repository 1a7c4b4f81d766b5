"""`MultiTensorApply`."""

from collections.abc import Callable
from typing import Any


class MultiTensorApply:
    """Calls a multi-tensor function with a chunk size. Ours ignore it; other libraries' functions may not."""

    available = True
    warned = False

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        """Has nothing to check: no part of the package needs to be compiled beforehand."""

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Any, tensor_lists: Any, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)
