"""Divides the searches among the ranks of the caller's process group, and gives every rank every result."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from apex._distributed.agreement import digest_of
from apex._distributed.collectives import all_reduce, device_for, has_process_group, takes


class Ranks:
    """All ranks must construct it. Those with different models, as in a pipeline, each work alone."""

    def __init__(self, model: nn.Module, signature: object) -> None:
        self._rank, self._size = 0, 1
        if not has_process_group():
            return
        group = getattr(model, "process_group", None)
        self._group: Any = group if isinstance(group, dist.ProcessGroup) else None
        if (size := dist.get_world_size(self._group)) == 1:
            return
        cpu = torch.device("cpu")
        own = cpu if takes(self._group, cpu) else next((p.device for p in model.parameters() if not p.is_cpu), cpu)
        self._device, digest = device_for(self._group, own), digest_of(signature)
        extremes = torch.tensor([digest, -digest], device=self._device)
        all_reduce(extremes, self._group, largest=True)
        if extremes.sum() == 0:
            self._rank, self._size = dist.get_rank(self._group), size

    def own(self, costs: list[int]) -> list[int]:
        """The numbers of this rank's searches."""
        by_cost = sorted(range(len(costs)), key=costs.__getitem__)
        return sorted(by_cost[self._rank :: self._size])

    def share(self, own: dict[int, list[int]], lengths: list[int]) -> list[list[int]]:
        orders = [own.get(number, [0] * length) for number, length in enumerate(lengths)]
        if self._size == 1 or not orders:
            return orders
        flat = torch.tensor([column for order in orders for column in order], device=self._device)
        all_reduce(flat, self._group)
        return [part.tolist() for part in flat.split(lengths)]
