"""Records the operators and launches of a forward pass and of its backward passes, below autograd.

A tensor is known by its memory, so views are not recorded: each operand is cut from its owner in one step.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from apex._runtime.replay import Links, Step, free, recording
from apex._runtime.torch_private import holds_its_values
from apex._runtime.torch_private.shortcuts import appending_empty
from apex._runtime.torch_private.subclasses import TorchDispatchMode

_aten = torch.ops.aten
_ALLOCATORS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class Unrepeatable(RuntimeError):
    """The steps would not always do what the code does."""


class Pass(NamedTuple):
    """Each of its steps appends its new tensors to the table."""

    steps: list[Step]
    last_uses: dict[int, int]  # for each slot that it makes or reads, the number of steps after which that is spent
    results: list[int | None]
    end: int  # the length of the table

    def freeing_all_but(self, kept: Collection[int]) -> "Pass":
        """With steps that free each other tensor after its last use, unless it is a result."""
        steps: list[Step] = []
        for count, step in enumerate(self.steps, 1):
            spent = [s for s, last in self.last_uses.items() if last == count and s not in (*kept, *self.results)]
            steps += [step, functools.partial(free, spent)] if spent else [step]
        return self._replace(steps=steps)

    def run(self, table: list[Any]) -> list[Any]:
        for step in self.steps:
            step(table)
        return [None if slot is None else table[slot] for slot in self.results]


class _Owner(NamedTuple):
    slot: int
    dtype: torch.dtype
    layout: tuple[Any, ...]
    offset: int


class Tape(TorchDispatchMode):
    """It holds no tensor, so they are freed when they would be without it."""

    def __init__(self) -> None:
        super().__init__()
        self._owners: dict[StorageWeakRef, _Owner] = {}
        self._is_launching = False

    def record(self, function: Callable[[], Sequence[Any]], given: Sequence[Tensor], first: int) -> tuple[Pass, Any]:
        """The table has `first` slots of earlier passes, and then `given`. `function` returns tensors or None."""
        self._owners = {memory: owner for memory, owner in self._owners.items() if owner.slot < first}
        self._size = first
        self._steps: list[Step] = []
        self._last_uses: dict[int, int] = {}
        self._views: dict[Any, int] = {}
        for tensor in given:
            self._own(tensor)
        recording.recorder = self
        try:
            with self:
                results = function()
        finally:
            recording.recorder = None
        slots = [None if result is None else self._slot_of(result) for result in results]
        return Pass(self._steps, self._last_uses, slots, self._size), results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_launching:
            return func(*args, **kwargs)
        if _UNREPEATABLE.intersection(func.tags):
            raise Unrepeatable(f"it uses {func}")
        result = func(*args, **kwargs)
        made, operands = list(_tensors_in(result)), list(_tensors_in((args, *kwargs.values())))
        known = set(map(memory_of, operands))
        is_new = [memory_of(tensor) not in known for tensor in made]
        if made and not any(is_new) and set(map(id, made)).isdisjoint(map(id, operands)):  # only views
            return result
        step = appending_empty(result) if func.overloadpacket in _ALLOCATORS else self._call(func, args, kwargs, is_new)
        for tensor, new in zip(made, is_new):
            if new:
                self._own(tensor)
        self._steps.append(step)
        return result

    def launch(self, arguments: Sequence[Any], launch: Callable[[list[Any], Links], Step]) -> None:
        """As `Recorder.launch`."""
        tensors = {position: a for position, a in enumerate(arguments) if isinstance(a, Tensor)}
        template = [None if position in tensors else a for position, a in enumerate(arguments)]
        if any(True for _ in _tensors_in(template)):
            raise Unrepeatable("it passes tensors to a kernel inside a tuple")
        links = list(zip(tensors, self._read(tensors.values(), by_address=True)))
        recording.recorder, self._is_launching = None, True
        self._steps.append(launch(template, links))
        recording.recorder, self._is_launching = self, False

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any], is_new: list[bool]) -> Step:
        slots = iter(self._read(_tensors_in((args, *kwargs.values()))))
        positional = [_getter(value, slots) for value in args]
        named = {name: _getter(value, slots) for name, value in kwargs.items()}

        def step(table: list[Any]) -> None:
            result = func(*[get(table) for get in positional], **{name: get(table) for name, get in named.items()})
            if type(result) is not Tensor:
                table += [tensor for tensor, new in zip(_tensors_in(result), is_new) if new]
            elif is_new[0]:
                table.append(result)

        return step

    def _read(self, tensors: Any, by_address: bool = False) -> list[int]:
        """The slots of the next step's operands."""
        slots = [self._slot_of(tensor, by_address) for tensor in tensors]
        self._last_uses.update(dict.fromkeys(slots, len(self._steps) + 1))
        return slots

    def _slot_of(self, tensor: Tensor, by_address: bool = False) -> int:
        owner = self._owners.get(memory_of(tensor))
        if owner is None or owner.dtype != tensor.dtype:
            raise Unrepeatable("it uses a tensor that is neither an argument nor an operator's result")
        layout, shift = _layout_of(tensor), tensor.storage_offset() - owner.offset
        if not shift and (by_address or layout == owner.layout):
            return owner.slot
        if (view := (owner.slot, layout, shift)) not in self._views:
            self._steps.append(_cutting(*view))
            self._last_uses[owner.slot], self._views[view] = len(self._steps), self._size
            self._size += 1
        return self._views[view]

    def _own(self, tensor: Tensor) -> None:
        if (memory := memory_of(tensor)) in self._owners:
            raise Unrepeatable("two of its tensors share their memory")
        self._owners[memory] = _Owner(self._size, tensor.dtype, _layout_of(tensor), int(tensor.storage_offset()))
        self._last_uses[self._size] = len(self._steps) + 1
        self._size += 1


def memory_of(tensor: Tensor) -> StorageWeakRef:
    if not holds_its_values(tensor):
        raise Unrepeatable("it has a tensor that is more than its memory")
    return StorageWeakRef(tensor.untyped_storage())


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride()


def _cutting(slot: int, layout: tuple[Any, ...], shift: Any) -> Step:
    shape, strides = layout
    if not shift:
        return lambda table: table.append(table[slot].as_strided(shape, strides))
    return lambda table: table.append(table[slot].as_strided(shape, strides, table[slot].storage_offset() + shift))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors_in(item)


def _getter(value: Any, slots: Iterator[int]) -> Callable[[list[Any]], Any]:
    """What finds an argument in the table. Its tensors take the next of `slots`."""
    if isinstance(value, Tensor):
        return operator.itemgetter(next(slots))
    if any(True for _ in _tensors_in(value)):
        items = [_getter(item, slots) for item in value]
        return lambda table: [get(table) for get in items]
    return lambda table: value
