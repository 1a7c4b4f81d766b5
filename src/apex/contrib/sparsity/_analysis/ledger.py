"""The record of which channels move together and which cannot move, and the free runs that follow from it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class Axis:
    """One axis of a tensor. The same object in two tensors means that they have the same size there."""

    size: int | None = None
    channels: Tensor | None = None  # their numbers, or None if no permutation moves anything along this axis
    is_assumed: bool = False  # the batch axis of a convolution, whose input was not proved to have one


class Place(NamedTuple):
    """Where a run of channels begins in a parameter or buffer."""

    tensor: Tensor
    dim: int
    start: int


class Run(NamedTuple):
    """Adjacent channels that may take any order, as long as all their places take the same."""

    length: int
    places: list[Place]


class Ledger:
    """Numbers the channels, and notes which must move together (ties), not at all (pins), or within a slice (cuts)."""

    def __init__(self) -> None:
        self._count = 0
        self._axes: dict[Tensor, list[Axis]] = {}
        self._ties: list[Tensor] = []
        self._pinned: list[Tensor] = []
        self._cuts: list[Tensor] = []
        self._unproved: dict[Axis, None] = {}

    def axes_of(self, tensor: Tensor) -> list[Axis]:
        """Those of a parameter or buffer. They are the same at every use, which ties shared weights."""
        if tensor not in self._axes:
            self._axes[tensor] = [self._new_axis(size) for size in tensor.shape]
        return list(self._axes[tensor])

    def pin(self, *axes: Axis) -> None:
        self._pinned += [axis.channels for axis in axes if axis.channels is not None]

    def tie(self, one: Axis, other: Axis) -> Axis:
        """An operation pairs these axes index by index. Returns an axis that stands for both."""
        if one is other:
            return one
        known = other if one.size is None else one
        if one.channels is None or other.channels is None or not len(one.channels) == len(other.channels) == known.size:
            self.pin(one, other)
            return Axis(known.size, is_assumed=one.is_assumed or other.is_assumed)
        self._unproved.pop(one, None)
        self._unproved.pop(other, None)
        self._ties.append(torch.stack([one.channels, other.channels]))
        return known

    def part(self, axis: Axis, start: int, stop: int) -> Axis:
        """A slice of an axis of known size. No channel may cross its ends."""
        if axis.channels is None or stop - start < 1:
            return Axis(max(stop - start, 0))
        self._cuts.append(axis.channels[start:stop])
        return Axis(stop - start, axis.channels[start:stop])

    def joined(self, axes: list[Axis]) -> Axis:
        """Axes of known sizes, end to end."""
        parts = []
        for axis in axes:
            if axis.channels is None:
                axis = self._new_axis(axis.size or 0)
                self.pin(axis)
            parts += [] if axis.channels is None else [axis.channels]
        return Axis(sum(map(len, parts)), torch.cat(parts)) if parts else Axis(0)

    def if_as_long(self, axis: Axis) -> Axis:
        """An axis of unknown size, which holds the channels of `axis` only if it is just as long.

        Being tied to an axis of that size proves it. Without proof the channels are pinned.
        """
        self._unproved[doubtful := Axis(None, axis.channels)] = None
        return doubtful

    def free_runs(self) -> list[Run]:
        if not self._count:
            return []
        self.pin(*self._unproved)
        label = self._labels()
        is_pinned = torch.zeros(self._count, dtype=torch.bool, device="cpu")
        for channels in self._pinned:
            is_pinned[label[channels]] = True
        stored = [
            (tensor, dim, label[axis.channels])
            for tensor, axes in self._axes.items()
            for dim, axis in enumerate(axes)
            if axis.channels is not None
        ]
        # A run goes on only between channels that are each other's neighbours wherever either of them appears.
        sequences = [labels for _, _, labels in stored] + [label[channels] for channels in self._cuts]
        end = label.new_full((1,), -1)
        chain = torch.cat([end, *(piece for labels in sequences for piece in (labels, end))])
        after, before = self._sole(chain[:-1], chain[1:]), self._sole(chain[1:], chain[:-1])
        places: dict[tuple[int, int], list[Place]] = defaultdict(list)
        for tensor, dim, labels in stored:
            left, right = labels[:-1], labels[1:]
            goes_on = (after[left] == right) & (before[right] == left) & (is_pinned[left] == is_pinned[right])
            starts = [0, *((~goes_on).nonzero().flatten() + 1).tolist()]
            for start, stop in zip(starts, [*starts[1:], len(labels)]):
                if not is_pinned[labels[start]]:
                    places[int(labels[start]), stop - start].append(Place(tensor, dim, start))
        return [Run(length, found) for (_, length), found in places.items()]

    def _new_axis(self, size: int) -> Axis:
        self._count += size
        return Axis(size, torch.arange(self._count - size, self._count, device="cpu") if size else None)

    def _labels(self) -> Tensor:
        """For each channel, the lowest number that it is tied to, directly or not."""
        label = torch.arange(self._count, device="cpu")
        ties = torch.cat([label.new_empty(2, 0), *self._ties], 1)
        while not torch.equal(*(ends := label[ties])):
            label.scatter_reduce_(0, ends.amax(0), ends.amin(0), "amin")
            while not torch.equal(label, jumped := label[label]):
                label = jumped
        return label

    def _sole(self, labels: Tensor, neighbours: Tensor) -> Tensor:
        """For each label, the neighbour that it always has, or -1."""
        labels, neighbours = labels[labels >= 0], neighbours[labels >= 0]
        low, high = (
            labels.new_full((self._count,), -1).scatter_reduce_(0, labels, neighbours, way, include_self=False)
            for way in ("amin", "amax")
        )
        return torch.where(low == high, low, -1)
