"""Tells the user about skipped steps once their flags have reached the host, without ever waiting for them."""

import atexit
import collections
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from apex._ops.multi_tensor.upload import is_capturing

Report = Callable[[list[float]], None]

_pending: collections.deque[tuple[torch.cuda.Event, Tensor, Report]] = collections.deque()
_lock = threading.RLock()


def report_when_known(values: Sequence[Tensor], report: Report) -> None:
    """Call `report` with the present values of these 0-dim tensors. Steps replayed from a CUDA graph go unreported."""
    device = values[0].device
    if is_capturing(device):
        return
    together = torch.stack([value.to(device) for value in values])
    if device.type != "cuda":
        report(together.tolist())
        return
    on_host, arrived = together.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(device))
    _pending.append((arrived, on_host, report))
    deliver(wait=False)


@atexit.register
def deliver(wait: bool = True) -> None:
    with _lock:
        while _pending and (wait or _pending[0][0].query()):
            arrived, values, report = _pending.popleft()
            if wait:
                arrived.synchronize()
            report(values.tolist())
