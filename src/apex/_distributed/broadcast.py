"""Starts all ranks from the same parameters."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.buckets.layout import FlatLayout, partition
from apex._distributed.collectives import all_gather, naming_lost_ranks

_BROADCAST_ELEMENTS = 2**25  # bounds the temporary


@naming_lost_ranks
@torch.no_grad()
def broadcast_parameters(params: Iterable[Tensor], group: Any = None) -> None:
    """Give every rank the values of the group's first. Raises on all of them if their sizes differ."""
    params = list(params)
    if not params or dist.get_world_size(group) == 1:
        return
    _check_alike(params, group)
    for bucket in partition(params, Tensor.numel, lambda p: (p.device, p.dtype), _BROADCAST_ELEMENTS):
        layout = FlatLayout(bucket)
        flat = bucket[0].new_empty(layout.size)
        torch._foreach_copy_(views := layout.views(flat), bucket)
        dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
        torch._foreach_copy_(bucket, views)


def _check_alike(params: list[Tensor], group: Any) -> None:
    """A mismatch would otherwise hang, or mix up tensors. Hashes of integers are the same in every process."""
    layouts = tuple((*p.shape, *_memory_order(p), p.dtype.itemsize) for p in params)
    mine = torch.tensor([len(params), sum(p.numel() for p in params), hash(layouts)], device=params[0].device)
    everyone = mine.new_empty(dist.get_world_size(group) * 3)
    all_gather(everyone, mine, group)
    first, *others = everyone.view(-1, 3).tolist()
    for rank, found in enumerate(others, 1):
        if found != first:
            raise RuntimeError(
                f"the ranks' parameters differ in shape, dtype or memory format: rank 0 has {first[0]} tensors with "
                f"{first[1]} elements, and rank {rank} has {found[0]} with {found[1]}. Build the same model on each."
            )


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted((axis for axis, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)
