"""Where each tensor lies in a flat buffer."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")

_ALIGNMENT = 8  # elements, so that kernels get their 128-bit accesses with 16-bit dtypes too


class FlatLayout:
    """Tensors end to end, each in its own memory order, padded so that the whole divides into `parts`."""

    def __init__(self, tensors: Sequence[Tensor], parts: int = 1) -> None:
        self.shapes = [tensor.shape for tensor in tensors]
        self.strides = [torch.empty_like(tensor, device="meta").stride() for tensor in tensors]
        self.ranges: list[tuple[int, int]] = []
        end = 0
        for shape in self.shapes:
            start = _rounded_up(end, _ALIGNMENT)
            end = start + shape.numel()
            self.ranges.append((start, end))
        self.size = _rounded_up(max(end, 1), _ALIGNMENT * parts)

    def view(self, flat: Tensor, slot: int) -> Tensor:
        return flat.as_strided(self.shapes[slot], self.strides[slot], self.ranges[slot][0])

    def views(self, flat: Tensor) -> list[Tensor]:
        return [self.view(flat, slot) for slot in range(len(self.shapes))]

    def in_memory_order(self, tensor: Tensor, slot: int) -> Tensor:
        """A tensor of the slot's shape as the vector that it would be in the buffer. A view, if it can be."""
        if tensor.stride() != self.strides[slot]:
            tensor = tensor.new_empty_strided(self.shapes[slot], self.strides[slot]).copy_(tensor)
        return tensor.as_strided([tensor.numel()], [1])


def partition(
    items: Iterable[Item], size_of: Callable[[Item], int], kind_of: Callable[[Item], Hashable], *capacities: float
) -> list[list[Item]]:
    """Buckets of one kind each, filled in order. Each closes with the item that takes it to its capacity.

    The last of `capacities` holds for all further buckets.
    """
    buckets: list[list[Item]] = []
    filling: dict[Hashable, tuple[list[Item], float]] = {}
    for item in items:
        kind = kind_of(item)
        bucket, room = filling.pop(kind, ([], capacities[min(len(buckets), len(capacities) - 1)]))
        if not bucket:
            buckets.append(bucket)
        bucket.append(item)
        if (room := room - size_of(item)) > 0:
            filling[kind] = bucket, room
    return buckets


def grouped(items: Iterable[Item], kind_of: Callable[[Item], Hashable]) -> list[list[Item]]:
    """One bucket for each kind, in order of first appearance."""
    return partition(items, lambda _: 0, kind_of, math.inf)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
