"""Tells the user about skipped steps and lost updates once the figures have reached the host, without waiting."""

import atexit
import collections
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from apex._runtime.upload import is_capturing

Report = Callable[[list[float]], None]

_pending: collections.deque[tuple[torch.cuda.Event, Tensor, Report]] = collections.deque()
_lock = threading.RLock()


def report_when_known(values: Tensor, report: Report) -> None:
    """Call `report` with the present values of this vector. Steps replayed from a CUDA graph go unreported."""
    device = values.device
    if is_capturing(device):
        return
    if device.type != "cuda":
        report(values.tolist())
        return
    on_host, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(device))
    _pending.append((arrived, on_host, report))
    deliver(wait=False)


@atexit.register
def deliver(wait: bool = True) -> None:
    if not _pending:
        return
    with _lock:
        while _pending and (wait or _pending[0][0].query()):
            arrived, values, report = _pending.popleft()
            if wait:
                arrived.synchronize()
            report(values.tolist())
