"""Tensors that pass from one GPU stream to another."""

from typing import Any

import torch
from torch import Tensor


def current_stream(device: torch.device) -> Any:
    """Quicker than the function of `torch.cuda`."""
    return torch.accelerator.current_stream(device)


def keep_alive(*tensors: Tensor | None) -> None:
    """These may come from another stream's memory, which must not be reused before this stream is done with them."""
    for tensor in tensors:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(current_stream(tensor.device))


class Streams:
    """Those that a backward pass has used. Autograd runs each layer's backward on the stream of its forward."""

    def __init__(self) -> None:
        self._used: set[Any] = set()

    def note(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._used.add(current_stream(device))

    def join(self) -> None:
        """Have the current streams wait for all that the others have been given so far."""
        for stream in self._used:
            if (current := current_stream(stream.device)) != stream:
                current.wait_stream(stream)

    def follow(self, device: torch.device) -> None:
        """Take over from the stream that came last, for work on one device that must all happen in order."""
        if device.type == "cuda" and (current := current_stream(device)) not in self._used:
            self.join()
            self._used = {current}

    def forget(self) -> None:
        """At the end of a pass, when autograd has had its caller's streams wait for these."""
        self._used.clear()
