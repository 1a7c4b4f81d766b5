"""Cuts a batch into chunks of equal matrices, which take turns in one work space, and plans each chunk's update."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._distributed.agreement import assert_agreement
from apex._ops.multi_tensor import TensorLists
from apex._ops.multi_tensor.workspace import ensure_room
from apex._ops.orthogonalization import orthogonalize, scratch_elements, working_dtype
from apex._ops.updates import muon
from apex.optimizers._batches import Batch
from apex.optimizers._muon.matrices import check_shape, iteration_of, matrices_in, rate_factor
from apex.optimizers._muon.sharing import Sharing, holders_of, sharing_of
from apex.optimizers._step import Step

WORK_BYTES = 2**30  # unless one matrix needs more
_CPU_WORK_BYTES = 2**26  # where batching gains little
_ALIGNMENT = 128  # elements


class Chunk(NamedTuple):
    batch: Batch
    members: list[tuple[int, slice | None]]  # positions in the batch, each with the part of its stack if not all
    shape: torch.Size  # of each member, as this rank holds it
    whole_shape: torch.Size
    sharing: Sharing | None
    first_owner: int

    @property
    def device(self) -> torch.device:
        return self.batch.lists.columns[1][self.members[0][0]].device

    @property
    def owned(self) -> int:
        count = len(self.members)
        return count if self.sharing is None else len(self.sharing.owned(count, self.first_owner))

    def sizes(self) -> list[int]:
        """The elements of this rank's directions, of the wholes that it assembles, and of the iteration's scratch."""
        number, rows, columns = matrices_in(self.whole_shape, self.batch.group)
        wholes = 0 if self.sharing is None else self.owned * self.whole_shape.numel()
        sizes = len(self.members) * self.shape.numel(), wholes, self.owned * number * scratch_elements(rows, columns)
        return [size + -size % _ALIGNMENT for size in sizes]


def chunks_of(batches: list[Batch], replicas: Any, tensor_group: Any, known: dict[Any, Sharing]) -> list[Chunk]:
    """Ranks that share matrices make the same chunks. `known` keeps what they have told each other."""
    found: list[tuple[Batch, dict[Any, list[int]]]] = []
    for batch in batches:
        alike: dict[Any, list[int]] = {}
        found.append((batch, alike))
        is_stacked, (_, weights, _, copies) = bool(batch.group.get("stacked")), batch.lists.columns
        for position, (p, local) in enumerate(zip(batch.params, weights)):
            holders = holders_of(p, copies and copies[position], is_stacked, replicas, tensor_group)
            alike.setdefault((local.device, (holders or local).shape, holders), []).append(position)
    _check_alike_on_ranks(found)
    chunks, turns = [], collections.Counter[Any]()
    for batch, alike in found:
        for (_, shape, holders), positions in alike.items():
            check_shape(batch.params[positions[0]], batch.group, batch.number)
            if holders is not None and holders not in known:
                known[holders] = sharing_of(batch.params[positions[0]], holders)
            group = holders and holders.group
            for chunk in _cut(batch, positions, shape, known.get(holders)):
                chunks.append(chunk._replace(first_owner=turns[group]))
                turns[group] += len(chunk.members)
    return chunks


def _check_alike_on_ranks(found: list[tuple[Batch, dict[Any, list[int]]]]) -> None:
    """Equal shapes would hide that a rank is sent the update of another matrix."""
    shared: dict[Any, list[Any]] = {}
    for batch, alike in found:
        for (device, _, holders), positions in alike.items():
            if holders is not None:
                active = {id(batch.params[position]) for position in positions}
                places = [place for place, p in enumerate(batch.group["params"]) if id(p) in active]
                shared.setdefault((holders.group, device), []).append((batch.number, places))
    for (group, device), places in shared.items():
        assert_agreement("which matrices have gradients", places, group, device)


def _cut(batch: Batch, positions: list[int], shape: torch.Size, sharing: Sharing | None) -> Iterator[Chunk]:
    local = batch.lists.columns[1][positions[0]]
    room = (_CPU_WORK_BYTES if local.is_cpu else WORK_BYTES) // working_dtype(local.device).itemsize
    number, rows, columns = matrices_in(shape, batch.group)
    each = max(number * (rows * columns + scratch_elements(rows, columns)), 1)
    if sharing is None and each > room and number > 1:
        for part in _even_parts(shape[0], room * shape[0] // each):
            part_shape = torch.Size([part.stop - part.start, *shape[1:]])
            yield from (Chunk(batch, [(position, part)], part_shape, part_shape, None, 0) for position in positions)
        return
    most = room // each
    if sharing is not None:
        size, largest = len(sharing.ranks), max(torch.Size(n for _, n in box).numel() for box in sharing.boxes)
        most = max(room // (each + size * largest) * size, min((room - each) // max(largest, 1), size))
    for part in _even_parts(len(positions), most):
        yield Chunk(batch, [(position, None) for position in positions[part]], local.shape, shape, sharing, 0)


def _even_parts(count: int, most: int) -> list[slice]:
    parts = -(-count // max(most, 1))
    length = -(-count // parts)
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


class Staged:
    """A chunk with its places in the work space."""

    def __init__(self, chunk: Chunk, space: Tensor) -> None:
        self._chunk, (batch, members, shape, *_) = chunk, chunk
        sizes, lists = chunk.sizes(), batch.lists
        directions, self._wholes, self._scratch, _ = space.split_with_sizes([*sizes, len(space) - sum(sizes)])
        self._directions = directions[: len(members) * shape.numel()]
        g, p, buffer, copy = (
            column and [column[i] if part is None else column[i].detach()[part] for i, part in members]
            for column in lists.columns
        )
        # The order of a matrix's columns is nothing to the iteration, so a convolution may keep its own.
        keeps_order = chunk.sharing is None and len(shape) > 2 and not batch.group.get("stacked")
        stack = self._directions.view(len(members), *shape)
        if keeps_order and len(strides := {each.stride() for each in p}) == 1 and _is_dense_by_rows(p[0]):
            stack = stack.as_strided(stack.shape, (shape.numel(), *strides.pop()))
        self._parts = list(stack.unbind())
        staged = TensorLists([g, p, buffer, None, self._parts, copy], (1, 5), lists.has_remainders)
        self.batch = batch._replace(params=[batch.params[i] for i, _ in members], lists=staged)

    def add_update(self, step: Step) -> None:
        chunk, group, lists, plan = self._chunk, self.batch.group, self.batch.lists, step.plan
        number, rows, columns = matrices_in(chunk.whole_shape, group)
        count = chunk.owned * number
        muon.find_direction(lists, float(group["momentum"]), group["nesterov"], step.factor, step.skip, plan)
        stored = self._directions if chunk.sharing is None else self._wholes[: count * rows * columns]
        iterate = orthogonalize, stored.view(count, rows, columns), iteration_of(group), self._scratch
        plan.reserve_small(chunk.device)
        if chunk.sharing is None:
            plan.then(*iterate)
        else:
            places = self._parts, stored.view(chunk.owned, *chunk.whole_shape), chunk.first_owner
            if any(start for box in chunk.sharing.boxes for start, _ in box[1:]):  # such boxes travel as copies
                ensure_room(chunk.device, [stored.nbytes] * 2)
            plan.then(chunk.sharing.collect, *places)
            plan.then(*iterate)
            plan.then(chunk.sharing.hand_back, *places)
        muon.move(lists, group["lr"], group["weight_decay"], rate_factor(rows, columns, group), step.skip, plan)


def staged(chunks: list[Chunk]) -> list[Staged]:
    needs: dict[torch.device, int] = {}
    for chunk in chunks:
        needs[chunk.device] = max(needs.get(chunk.device, 0), sum(chunk.sizes()))
    spaces = {device: torch.empty(size, dtype=working_dtype(device), device=device) for device, size in needs.items()}
    return [Staged(chunk, spaces[chunk.device]) for chunk in chunks]


def _is_dense_by_rows(weight: Tensor) -> bool:
    return weight.movedim(1, -1).is_contiguous()
