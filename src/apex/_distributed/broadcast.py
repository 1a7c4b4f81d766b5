"""Starts all ranks from the same parameters."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.agreement import check_agreement
from apex._distributed.buckets.layout import FlatLayout, partition
from apex._distributed.collectives import naming_lost_ranks

_BROADCAST_ELEMENTS = 2**25  # bounds the temporary


@naming_lost_ranks
@torch.no_grad()
def broadcast_parameters(params: Iterable[Tensor], group: Any = None) -> None:
    """Give every rank the values of the group's first. Raises on all of them if their tensors are not alike."""
    params = list(params)
    if not params or dist.get_world_size(group) == 1:
        return
    facts = {
        "the number of parameters": len(params),
        "the parameters' shapes": [tuple(p.shape) for p in params],
        "the parameters' dtypes": [p.dtype for p in params],
        "the parameters' memory formats": list(map(_memory_order, params)),
    }
    check_agreement(facts, group, params[0].device)
    for bucket in partition(params, Tensor.numel, lambda p: (p.device, p.dtype), _BROADCAST_ELEMENTS):
        layout = FlatLayout(bucket)
        flat = bucket[0].new_empty(layout.size)
        torch._foreach_copy_(views := layout.views(flat), bucket)
        dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
        torch._foreach_copy_(bucket, views)


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted((axis for axis, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)
