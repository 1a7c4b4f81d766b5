"""Gives each matrix to one rank, which assembles it from the ranks' parts and sends the result back.

Under DDP every rank's part is the whole. Under FSDP2 and tensor parallelism it is a box within the whole.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.collectives import all_gather, device_for
from apex._distributed.point_to_point import Message, Transfer
from apex._ops.multi_tensor.shards import dtensor_type
from apex._runtime.torch_private.groups import group_of_mesh

Box = tuple[tuple[int, int], ...]  # the start and the length along each dimension


class Sharing(NamedTuple):
    """For parameters of one shape and placement."""

    group: Any
    ranks: tuple[int, ...]  # global
    boxes: tuple[Box, ...]  # one for each of those
    place: int  # this rank's among them

    def owned(self, count: int, first: int) -> range:
        """Which of `count` parameters this rank works on, if the rank at `first` takes the first."""
        return range((self.place - first) % len(self.ranks), count, len(self.ranks))

    def collect(self, parts: Sequence[Tensor], wholes: Tensor, first: int) -> None:
        """Of ranks that hold the same box, the first from the owner on supplies it."""
        self._exchange(parts, wholes, first, to_owners=True)

    def hand_back(self, parts: Sequence[Tensor], wholes: Tensor, first: int) -> None:
        self._exchange(parts, wholes, first, to_owners=False)

    def _exchange(self, parts: Sequence[Tensor], wholes: Tensor, first: int, to_owners: bool) -> None:
        size = len(self.ranks)
        as_holder: list[Message] = []
        as_owner: list[Message] = []
        for number, part in enumerate(parts):
            owner = (first + number) % size
            holders = [i % size for i in range(owner, owner + size) if all(n for _, n in self.boxes[i % size])]
            if to_owners:
                holders = list({self.boxes[i]: i for i in reversed(holders)}.values())
            if self.place in holders:
                as_holder.append((part, self.ranks[owner]))
            if self.place == owner:
                as_owner += [(_within(wholes[number // size], self.boxes[i]), self.ranks[i]) for i in holders]
        Transfer(*((as_holder, as_owner) if to_owners else (as_owner, as_holder)), self.group).wait()


def placement_of(p: Any, is_stacked: bool) -> Any:
    """None if this rank holds whole matrices: those of a plain tensor, or some of a stack."""
    if not isinstance(p, dtensor_type()) or p.device_mesh.size() == 1:
        return None
    axes = {axis % p.dim() for placement in p.placements if (axis := getattr(placement, "dim", None)) is not None}
    return None if is_stacked and axes and max(axes) < p.dim() - 2 else (p.device_mesh, p.placements)


def sharing_of(p: Any, replicas: Any) -> Sharing:
    """Among a DTensor's ranks, or else among `replicas`. Collective."""
    group, box = replicas, [(0, size) for size in p.shape]
    if isinstance(p, dtensor_type()):
        (chunk,) = p.__create_chunk_list__()  # what a distributed checkpoint asks
        group, box = group_of_mesh(p.device_mesh), list(zip(chunk.offsets, p.to_local().shape))
    mine = torch.tensor(box, device=device_for(group, p.device))
    ranks = dist.get_process_group_ranks(group)
    all_gather(everyone := mine.new_empty((len(ranks) * len(box), 2)), mine, group)
    boxes = tuple(tuple((start, length) for start, length in its) for its in everyone.view(len(ranks), -1, 2).tolist())
    return Sharing(group, tuple(ranks), boxes, dist.get_rank(group))


def _within(whole: Tensor, box: Box) -> Tensor:
    return whole[tuple(slice(start, start + length) for start, length in box)]
