"""One batch of sends and receives, on any backend."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

Message = tuple[Tensor, int]  # a tensor, and the global rank at the other end


class Transfer:
    """Starts the batch. The receiving tensors, which may be strided, are valid after `wait()`.

    Messages between two ranks are matched in the order in which they are listed.
    """

    def __init__(self, sends: Sequence[Message], receives: Sequence[Message], group: dist.ProcessGroup | None) -> None:
        rank = dist.get_rank()
        to_self = [tensor.detach() for tensor, peer in sends if peer == rank]
        from_self = [tensor for tensor, peer in receives if peer == rank]
        if len(to_self) != len(from_self):
            raise RuntimeError(f"rank {rank} sends itself {len(to_self)} tensors, but expects {len(from_self)}.")
        self._copies = list(zip(from_self, to_self))
        self._operations = []  # they keep the buffers alive
        for tensor, peer in sends:
            if peer != rank:
                buffer = tensor.detach().to(_wire_device(tensor, group)).contiguous()
                self._operations.append(dist.P2POp(dist.isend, buffer, peer, group))
        for tensor, peer in receives:
            if peer != rank:
                buffer, device = tensor.detach(), _wire_device(tensor, group)
                if device != tensor.device or not tensor.is_contiguous():
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                    self._copies.append((tensor, buffer))
                self._operations.append(dist.P2POp(dist.irecv, buffer, peer, group))
        self._works = dist.batch_isend_irecv(self._operations) if self._operations else []

    def wait(self) -> None:
        """May be repeated, unlike the `wait` of a gloo request, which would hang."""
        while self._works:
            self._works.pop(0).wait()
        for tensor, buffer in self._copies:
            tensor.detach().copy_(buffer)
        self._copies, self._operations = [], []


def _wire_device(tensor: Tensor, group: dist.ProcessGroup | None) -> torch.device:
    """gloo's collectives take GPU tensors, but its sends and receives read any address as the host's."""
    if not tensor.is_cpu and f"{tensor.device.type}:gloo" in dist.get_backend_config(group):
        return torch.device("cpu")
    return tensor.device
