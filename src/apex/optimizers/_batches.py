"""Turns a parameter group into the checked lists of tensors that an update rule takes."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._mixed_precision.masters import are_same
from apex._ops.multi_tensor import TensorLists
from apex._ops.multi_tensor.shards import gradients_of
from apex.optimizers._options import Group

New = Callable[[Tensor, str], Tensor]


class Batch(NamedTuple):
    """Parameters that one call of a rule can update. `lists` holds gradients, weights, the state, and copies."""

    number: int  # of the group
    group: Group
    params: list[Tensor]
    label: Any
    lists: TensorLists


def states_of(state: Any, params: Sequence[Tensor]) -> list[Any]:
    """A tensor hashes in Python, which is slow. The state is usually in the order of the parameters anyway."""
    return list(state.values() if are_same(state, params) else map(state.get, params))


class Rows:
    """The parameters of a group that have a gradient, with all that belongs to each. Making them changes nothing."""

    def __init__(
        self, number: int, group: Group, grads: Sequence[Any] | None = None, copies: Sequence[Any] | None = None
    ) -> None:
        params = group["params"]
        if grads is None:
            grads = gradients_of(params)
        else:
            grads = [p.grad if grad is None else grad for p, grad in zip(params, grads)]
        if NoneType in set(map(type, grads)):
            active = [grad is not None for grad in grads]
            params, grads = list(itertools.compress(params, active)), list(itertools.compress(grads, active))
            copies = copies and list(itertools.compress(copies, active))
        self.number, self.group, self.params, self.grads, self.weights = number, group, params, grads, params
        self.copies: Any = copies
        self.has_remainders = False  # in the place of copies
        self.headers: list[Tensor] | None = None  # of 8-bit moments
        self.states: list[Any] = []
        self.moments: list[Any] = []
        self.is_new: list[bool] | None = None  # whether each has only now got its moments
        self.unstored: dict[Tensor, dict[str, Tensor]] = {}  # the state that has been made for this step

    def find_state(self, state: Any, names: Sequence[str | None], new: New) -> None:
        self.states = states_of(state, self.params)
        try:
            self.moments = [name and list(map(operator.itemgetter(name), self.states)) for name in names]
        except (KeyError, TypeError):
            self.is_new = [self._add(index, list(filter(None, names)), new) for index in range(len(self.params))]
            self.moments = [name and [entry[name] for entry in self.states] for name in names]

    def find_extras(self, name: str, dtypes: Sequence[torch.dtype], new: New) -> list[Any]:
        """The state `name` of each parameter of these dtypes, and None for the others."""
        wanted = [p.dtype in dtypes for p in self.params]
        try:
            return [entry[name] if is_wanted else None for entry, is_wanted in zip(self.states, wanted)]
        except (KeyError, TypeError):
            for index in itertools.compress(itertools.count(), wanted):
                self._add(index, [name], new)
            return self.find_extras(name, dtypes, new)

    def batches(self, labels: Sequence[Hashable] | None) -> list[Batch]:
        """Split by label, and by whether there is a copy to write."""
        columns = [self.params, self.headers, self.grads, self.weights, *self.moments]
        if self.params and labels is None and (self.copies is None or NoneType not in set(map(type, self.copies))):
            return [self._batch(None, [*columns, self.copies])]
        has_copy = [False] * len(self.params) if self.copies is None else [copy is not None for copy in self.copies]
        kinds: list[Any] = has_copy if labels is None else list(zip(labels, has_copy))
        chosen: dict[Any, list[int]] = {kind: [] for kind in dict.fromkeys(kinds)}
        if len(chosen) == 1:
            return [self._batch(labels and labels[0], [*columns, self.copies if has_copy[0] else None])]
        for index, kind in enumerate(kinds):
            chosen[kind].append(index)
        return [
            self._batch(
                labels and labels[rows[0]],
                [
                    column and [column[i] for i in rows]
                    for column in (*columns, self.copies if has_copy[rows[0]] else None)
                ],
            )
            for rows in chosen.values()
        ]

    def _add(self, index: int, names: Sequence[str], new: New) -> bool:
        """Make those of `names` that a parameter's state lacks. Returns whether there were any."""
        p, entry = self.params[index], self.states[index] or {}
        if made := {name: new(p, name) for name in names if name not in entry}:
            self.unstored.setdefault(p, {}).update(made)
            self.states[index] = {**entry, **made}
        return bool(made)

    def _batch(self, label: Any, columns: list[Any]) -> Batch:
        params, headers, *tensors = columns
        lists = TensorLists(tensors, (1, len(tensors) - 1), self.has_remainders, headers=headers)
        return Batch(self.number, self.group, params, label, lists)
