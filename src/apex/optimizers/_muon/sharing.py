"""Gives each matrix to one rank, which assembles it from the ranks' parts and sends the result back.

Under DDP every rank's part is the whole. Under FSDP2 and tensor parallelism it is a box within the whole.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.collectives import all_gather, device_for, rank_and_world
from apex._distributed.point_to_point import Message, Transfer
from apex._ops.multi_tensor.shards import dtensor_type
from apex._runtime.torch_private.groups import group_of_mesh
from apex.optimizers._tensor_parallel import our_tensor_group, tagged_one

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


class Holders(NamedTuple):
    """Who holds a parameter. Parameters with equal holders and shapes have the same `Sharing`."""

    group: Any
    shape: torch.Size  # of the whole
    split: Any  # a DTensor's mesh and placements, the dimension that is split evenly, or None for replicas


def holders_of(p: Any, copy: Any, is_stacked: bool, replicas: Any, tensor_group: Any) -> Holders | None:
    """None if this rank works alone on whole matrices."""
    tagged = tagged_one(p, copy)
    if isinstance(p, dtensor_type()):
        axes = [axis for placement in p.placements if (axis := getattr(placement, "dim", None)) is not None]
        holders = Holders(group_of_mesh(p.device_mesh), p.shape, (p.device_mesh, p.placements))
    elif tagged is not None and rank_and_world()[1] > 1:
        group, axes, shape = tensor_group or _needed_tensor_group(p), [tagged.partition_dim], list(p.shape)
        shape[axes[0]] *= group.size()
        holders = Holders(group, torch.Size(shape), axes[0] % p.dim())
    else:
        axes, holders = [], Holders(replicas, p.shape, None)
    has_whole_matrices = is_stacked and axes and all(axis % p.dim() < p.dim() - 2 for axis in axes)
    return None if holders.group is None or holders.group.size() == 1 or has_whole_matrices else holders


def sharing_of(p: Any, holders: Holders) -> Sharing:
    """Collective. Strided shards are taken to lie side by side, since the order of rows or columns changes nothing."""
    group, place = holders.group, dist.get_rank(holders.group)
    if isinstance(p, dtensor_type()):
        (chunk,) = p.__create_chunk_list__()  # what a distributed checkpoint asks
        box = list(zip(chunk.offsets, p.to_local().shape))
    else:
        box = [(place * size * (axis == holders.split), size) for axis, size in enumerate(p.shape)]
    mine, ranks = torch.tensor(box, device=device_for(group, p.device)), dist.get_process_group_ranks(group)
    all_gather(everyone := mine.new_empty((len(ranks) * len(box), 2)), mine, group)
    boxes = tuple(tuple((start, length) for start, length in its) for its in everyone.view(len(ranks), -1, 2).tolist())
    return Sharing(group, tuple(ranks), boxes, place)


def _needed_tensor_group(p: Tensor) -> Any:
    if (group := our_tensor_group()) is None:
        raise RuntimeError(
            f"a parameter of shape {tuple(p.shape)} is marked tensor_model_parallel, and Muon needs the whole matrix. "
            "Give FusedMuon the tensor_group over which it is split."
        )
    return group


def _within(whole: Tensor, box: Box) -> Tensor:
    return whole[tuple(slice(start, start + length) for start, length in box)]
