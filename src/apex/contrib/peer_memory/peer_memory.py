"""A pool of memory on each rank, at which the other ranks of its node can read and write."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.collectives import rank_and_world
from apex.contrib.peer_memory._regions import DeviceRegion, HostRegion, Opener

ALIGNMENT = 256


class _Request(NamedTuple):
    sizes: tuple[int, int]
    peers: list[int]
    node: list[int]


class PeerMemoryPool:
    """A static and a dynamic region of these sizes in bytes. Every rank of the world must construct it together.

    `peer_ranks` are by default those of the caller's node. If the memory cannot be shared, only
    `allocate_peer_tensors` raises, since the halo exchangers work without it.
    """

    def __init__(self, static_size: int, dynamic_size: int, peer_ranks: Sequence[int] | None = None) -> None:
        if static_size < 0 or dynamic_size < 0:
            raise ValueError(f"the sizes are {static_size} and {dynamic_size}, but must not be negative.")
        rank, world = rank_and_world()
        node = _ranks_of_node(rank, world)
        self.static_size, self.dynamic_size = _aligned(static_size), _aligned(dynamic_size)
        self.peer_ranks = node if peer_ranks is None else list(peer_ranks)
        if not all(0 <= peer < world for peer in self.peer_ranks):
            raise AssertionError(f"peer_ranks is {self.peer_ranks}, but the world has {world} ranks.")
        self.static_offset = self.dynamic_offset = 0
        requests = _from_every_rank(_Request((self.static_size, self.dynamic_size), self.peer_ranks, node))
        _check(requests)

        size = self.static_size + self.dynamic_size
        region = self._region = (DeviceRegion if torch.cuda.is_available() else HostRegion)(size)
        self._openers: dict[int, Opener] = {rank: lambda: region.bytes}
        self._problems: dict[int, str] = {}
        try:
            self._share(rank, [other for other, request in enumerate(requests) if rank in request.peers])
        finally:
            region.seal()

    def reset(self) -> None:
        """Hand out the dynamic region from its start again. Its contents stay."""
        self.dynamic_offset = 0

    def allocate_peer_tensors(
        self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool, dynamic: bool
    ) -> list[Tensor]:
        """The next piece of a region, as one tensor for each of `peer_ranks` that aliases that rank's memory.

        Nothing is communicated, so ranks must allocate in the same order.
        """
        if min(shape, default=0) < 0 or (channels_last and len(shape) != 4):
            raise ValueError(f"shape is {tuple(shape)}, but must have no negative size, and 4 sizes for channels_last.")
        size = math.prod(shape) * dtype.itemsize
        offset, room = (self.dynamic_offset, self.dynamic_size) if dynamic else (self.static_offset, self.static_size)
        if offset + size > room:
            kind = "dynamic" if dynamic else "static"
            raise AssertionError(f"the {kind} region has {room - offset} of {room} bytes left, but {size} are needed.")
        start = offset + self.static_size if dynamic else offset
        layout = torch.channels_last if channels_last else torch.contiguous_format
        strides = torch.empty(tuple(shape), device="meta", memory_format=layout).stride()
        # Through `.data`, so that autograd does not take a write to one piece for a change to all the others.
        pieces = [self._open(peer).data[start : start + size].view(dtype) for peer in self.peer_ranks]
        if dynamic:
            self.dynamic_offset += _aligned(size)
        else:
            self.static_offset += _aligned(size)
        return [piece.as_strided(tuple(shape), strides) for piece in pieces]

    def _share(self, rank: int, users: list[int]) -> None:
        if not self._region.bytes.numel():
            self._openers = dict.fromkeys(self.peer_ranks, self._openers[rank])
        exports: dict[int, Any] | str
        try:
            exports = {user: self._region.export() for user in users if user != rank and self._region.bytes.numel()}
        except RuntimeError as error:
            exports = str(error)
        offers = _from_every_rank(exports)
        for peer in set(self.peer_ranks) - self._openers.keys():
            if isinstance(offers[peer], str):
                self._problems[peer] = offers[peer]
                continue
            try:
                self._openers[peer] = self._region.accept(offers[peer][rank])
            except OSError as error:
                self._problems[peer] = str(error)
        _from_every_rank(None)  # after this, every rank has accepted

    def _open(self, peer: int) -> Tensor:
        if peer in self._problems:
            raise RuntimeError(f"the memory of rank {peer} cannot be mapped: {self._problems[peer]}")
        return self._openers[peer]()


def _aligned(size: int) -> int:
    return -(-int(size) // ALIGNMENT) * ALIGNMENT


def _ranks_of_node(rank: int, world: int) -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else int(os.environ.get("LOCAL_WORLD_SIZE", world))
    first = rank - rank % count
    return list(range(first, min(first + count, world)))


def _from_every_rank(value: Any) -> list[Any]:
    values = [value] * rank_and_world()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _check(requests: list[_Request]) -> None:
    """Every rank checks every request, so that all raise and none is left waiting."""
    for rank, (sizes, peers, node) in enumerate(requests):
        for peer in peers:
            if peer not in node:
                raise AssertionError(f"peer_ranks of rank {rank} has {peer}, but its node holds the ranks {node}.")
            if requests[peer].sizes != sizes:
                raise AssertionError(
                    f"rank {rank} has regions of {sizes} bytes, but rank {peer} {requests[peer].sizes}."
                )
