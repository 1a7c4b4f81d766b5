"""Batch norm's two collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.collectives import all_gather, all_reduce, has_process_group
from apex._runtime.gate import is_free_to_read


def peers(group: Any) -> Any:
    """The group that `group` stands for (None: the default one), or None if this process works alone."""
    if group is None:
        if not has_process_group():
            return None
        group = dist.group.WORLD
    size = dist.get_world_size(group)
    if size < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the layer's process_group. Give each rank its own group.")
    return group if size > 1 else None


def gathered(vector: Tensor, group: Any) -> Tensor:
    """Every rank's `vector`, one to a row."""
    size = dist.get_world_size(group)
    rows = vector.new_empty(size * vector.shape[0])
    all_gather(rows, vector, group)
    return rows.view(size, -1)


def has_arrived(result: Tensor, group: Any) -> bool:
    """Whether the host has had to wait for this result of a collective anyway."""
    return is_free_to_read(result) or f"{result.device.type}:gloo" in dist.get_backend_config(group)


def summed(vector: Tensor, group: Any) -> Tensor:
    """The sum over the ranks. It is differentiable, and overwrites `vector` unless it is being differentiated."""
    if group is None:
        return vector
    if torch.is_grad_enabled():
        return _Sum.apply(vector, group)
    all_reduce(vector, group)
    return vector


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return summed(vector.clone(), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None
