"""Copies a table of integers to a GPU without making the host wait, also while a CUDA graph is being captured."""

import array
import threading
from collections.abc import Iterable

import torch
from torch import Tensor

# A captured copy reads its source at every replay, so sources are kept for good. They are cut from memory that was
# pinned beforehand, since older releases of PyTorch cannot pin any during a capture.
_SPARE_ENTRIES = 2**17
_spare = torch.empty(0, dtype=torch.int64, device="cpu")
_captured: list[Tensor] = []
_lock = threading.Lock()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on the current stream of `device`, which need not be the current one."""
    if device.type != "cuda":
        return False
    if device.index is None or device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def upload(values: Iterable[int], device: torch.device) -> Tensor:
    global _spare
    table = torch.frombuffer(array.array("q", values), dtype=torch.int64)
    if device.type != "cuda":
        return table.to(device)
    size = len(table)
    if not is_capturing(device):
        if len(_spare) < max(_SPARE_ENTRIES // 2, 4 * size):
            with _lock, torch.inference_mode(False):
                _spare = torch.empty(max(_SPARE_ENTRIES, 8 * size), dtype=torch.int64, device="cpu", pin_memory=True)
        return table.pin_memory().to(device, non_blocking=True)  # PyTorch keeps the source until the copy has run
    with _lock, torch.inference_mode(False):
        source = _spare[:size].copy_(table) if size <= len(_spare) else table.pin_memory()
        _spare = _spare[size:]
        _captured.append(source)
    return source.to(device, non_blocking=True)
