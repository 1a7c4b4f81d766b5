"""Remembers what follows from the signature of a call, so that checks and choices are made once for each kind of call.

A signature is the values of the arguments that are not tensors, and of each tensor all but its values: type, device,
dtype, shape, strides and alignment.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.nn import Parameter

from apex._runtime.torch_private.shortcuts import metadata_guard

PLAIN_TYPES = (Tensor, Parameter)
MOST_SIGNATURES = 512  # for each function
_MOST_ALIKE = 16  # of those that differ only in what their guards tell apart, since these are tried in turn

Result = TypeVar("Result")
_Picker = Callable[[Sequence[Any]], Any]

_gcd, _address_of = math.gcd, Tensor.data_ptr

memories: "weakref.WeakSet[remembered[Any]]" = weakref.WeakSet()


class remembered(Generic[Result]):
    """Decorates a function of positional arguments whose result depends only on their signature, and holds no tensor.

    For eager code. Calls with tensor subclasses, tensors without storage or unhashable values are not remembered.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._results: dict[Any, list[tuple[Callable[..., bool], Result]]] = {}
        self.size = 0
        memories.add(self)

    def __call__(self, *arguments: Any) -> Result:
        return self.of(arguments)

    def of(self, arguments: tuple[Any, ...]) -> Result:
        # Every pass over the arguments is made in C: this runs on each call of each operation.
        pick_tensors, pick_values = _pickers(tuple(map(type, arguments)))
        try:
            tensors = pick_tensors(arguments)
            offsets = None if _gcd(16, *map(_address_of, tensors)) == 16 else _offsets_of(tensors)
            key = (pick_values, pick_values(arguments), tensors[0].shape, offsets)
            alike = self._results.get(key, ())
        except (RuntimeError, TypeError):
            key, alike = None, ()
        for guard, result in alike:
            if guard(*tensors):
                return result
        result = self._function(*arguments)
        if key is not None and (guard := metadata_guard(tensors))(*tensors):
            if self.size >= MOST_SIGNATURES:
                self.forget()
            self._results[key] = [(guard, result), *alike[: _MOST_ALIKE - 1]]
            self.size += len(alike) < _MOST_ALIKE
        return result

    def forget(self) -> None:
        self._results, self.size = {}, 0


def forget_all() -> None:
    """For tests and tuning, after changing a threshold or a launch setting."""
    for memory in memories:
        memory.forget()


def _offsets_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.data_ptr() % 16 for tensor in tensors])


@functools.cache
def _pickers(kinds: tuple[type, ...]) -> tuple[Any, _Picker]:
    """What picks the tensors from arguments of these types, or None if they are not plain; and what picks the rest."""
    tensors = [position for position, kind in enumerate(kinds) if hasattr(kind, "__torch_function__")]
    is_plain = tensors and all(kinds[position] in PLAIN_TYPES for position in tensors)
    return picker(tensors) if is_plain else None, picker([i for i in range(len(kinds)) if i not in tensors])


def picker(positions: list[int]) -> _Picker:
    """Always gives a sequence."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
