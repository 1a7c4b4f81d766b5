"""One batch of sends and receives, on any backend."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.collectives import naming_lost_ranks, wait_for
from apex._distributed.streams import current_stream, keep_alive

Message = tuple[Tensor, int]  # a tensor, and the global rank at the other end


class Transfer:
    """Starts the batch. The receiving tensors, which may be strided, are valid after `wait()`.

    Messages between two ranks are matched in the order in which they are listed.
    """

    @naming_lost_ranks
    def __init__(self, sends: Sequence[Message], receives: Sequence[Message], group: dist.ProcessGroup | None) -> None:
        rank = dist.get_rank()
        to_self = [tensor.detach() for tensor, peer in sends if peer == rank]
        from_self = [tensor for tensor, peer in receives if peer == rank]
        if len(to_self) != len(from_self):
            raise RuntimeError(f"rank {rank} sends itself {len(to_self)} tensors, but expects {len(from_self)}.")
        for target, source in zip(from_self, to_self):
            target.detach().copy_(source)
        self._sent_to_self = current_stream(to_self[0].device) if to_self and to_self[0].is_cuda else None
        self._received, self._copies = [tensor for tensor, _ in receives], []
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
        """May be repeated, unlike the `wait` of a gloo request, which would hang. It may be on another stream."""
        if self._sent_to_self is not None:
            current_stream(self._sent_to_self.device).wait_stream(self._sent_to_self)
        while self._works:
            wait_for(self._works.pop(0))
        for tensor, buffer in self._copies:
            tensor.detach().copy_(buffer)
        keep_alive(*self._received, *(buffer for _, buffer in self._copies))
        self._received, self._copies, self._operations, self._sent_to_self = [], [], [], None


def _wire_device(tensor: Tensor, group: dist.ProcessGroup | None) -> torch.device:
    """gloo's collectives take GPU tensors, but its sends and receives read any address as the host's."""
    if not tensor.is_cpu and f"{tensor.device.type}:gloo" in dist.get_backend_config(group):
        return torch.device("cpu")
    return tensor.device
