"""Runs the host side of an operation a few times per signature, and then repeats only its operators and launches.

Working out tilings, grids and keys costs more host time than the launches themselves, and on all but the largest
inputs more than the kernels do.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from apex._runtime.precision import autocast_dtype, autocast_off
from apex._runtime.signatures import picker, remembered
from apex._runtime.torch_private import dispatch_modes
from apex._runtime.torch_private.shortcuts import appending_empty

Step = Callable[[list[Any]], None]  # takes the table of tensors: the arguments, None, then each result in turn
Links = list[tuple[int, int]]  # for each tensor among a call's arguments, its position there and its slot in the table

PLAIN_CALLS = 8  # recording costs about as much host time as this many replays save, and a shape may never come again

_ALLOCATORS = (torch.empty, torch.empty_like, Tensor.new_empty, Tensor.new_empty_strided)


class _Recording(threading.local):
    recorder: Any = None  # a `Recorder` or a `Tape`


recording = _Recording()


class _Recorded(NamedTuple):
    steps: list[Step]
    pick_results: Callable[[list[Any]], Any]
    has_operators: bool  # besides allocations


class Script:
    """A function, for arguments of one signature. Its course must not depend on the values in its tensors.

    Arguments are positional: tensors, or hashable values that hold none. It returns a tensor, or some tensors or None.
    It may launch kernels, and call operators that return tensors. Autocast does not act on those.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._function, self._calls = function, 0
        self._recorded: _Recorded | None = None
        first = next(argument for argument in arguments if isinstance(argument, Tensor))
        self._pause, self._is_cast = autocast_off(first), autocast_dtype(first) is not None

    def run(self, *arguments: Any) -> Any:
        if self._recorded is None or dispatch_modes():  # selective checkpointing must see the same operators each time
            with self._pause:
                return self._run_or_record(arguments)
        steps, pick_results, has_operators = self._recorded
        table = [*arguments, None]
        if has_operators and self._is_cast:
            with self._pause:
                for step in steps:
                    step(table)
        else:
            for step in steps:
                step(table)
        return pick_results(table)

    def _run_or_record(self, arguments: Sequence[Any]) -> Any:
        self._calls += 1
        if self._calls <= PLAIN_CALLS or dispatch_modes():
            return self._function(*arguments)
        results, self._recorded = _record(self._function, arguments)
        return results


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function with a `Script` for each signature."""
    script_for = remembered(lambda *arguments: Script(function, arguments)).of

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return function(*arguments) if recording.recorder else script_for(arguments).run(*arguments)

    return call


def filled(template: list[Any], links: Links, table: list[Any]) -> list[Any]:
    arguments = template.copy()
    for position, slot in links:
        arguments[position] = table[slot]
    return arguments


def _record(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, _Recorded | None]:
    # New objects, so that a tensor given twice is still two arguments.
    given = [a.detach() if isinstance(a, Tensor) else a for a in arguments]
    recorder = recording.recorder = Recorder(given)
    try:
        with recorder:
            is_seen = has_torch_function((None,))  # not so where modes are disabled
            results = function(*given) if is_seen else None
    finally:
        recording.recorder = None
    if results is None:
        return function(*arguments), None
    each = (results,) if (is_single := isinstance(results, Tensor)) else results
    slots = list(map(recorder.slot_of, each))
    each = tuple([arguments[slot] if slot < len(given) else result for slot, result in zip(slots, each)])
    pick = operator.itemgetter(*slots) if is_single else picker(slots)
    return each[0] if is_single else each, _Recorded(list(recorder.steps_keeping(slots)), pick, recorder.has_operators)


class Recorder(TorchFunctionMode):
    """It holds no tensor, so they are freed when they would be without it."""

    def __init__(self, arguments: list[Any]) -> None:
        super().__init__()
        self._slots = WeakIdKeyDictionary({a: slot for slot, a in enumerate(arguments) if isinstance(a, Tensor)})
        self._given = {tensor.untyped_storage().data_ptr() for tensor in self._slots}
        self._none, self._size = len(arguments), len(arguments) + 1
        self._steps: list[Step] = []
        self._last_uses: dict[int, int] = {}  # of the slots whose memory is not an argument's
        self._last_result = 0
        self._is_launching = self.has_operators = False

    def slot_of(self, tensor: Tensor | None) -> int:
        if tensor is not None and tensor not in self._slots:
            raise RuntimeError(
                "a replayed function has used a tensor that is neither an argument nor an operator's result."
            )
        return self._none if tensor is None else self._slots[tensor]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made = result if type(result) is tuple else (result,)
        if self._is_launching or not (made and isinstance(made[0], Tensor)):
            return result
        if not (args and result is args[0] and func in (Tensor.contiguous, Tensor.to, Tensor.long)):
            step = _operator_step(func, *self._split(args), kwargs or {}, made is result)
            for tensor in made:
                if tensor.untyped_storage().data_ptr() not in self._given:
                    self._last_uses[self._size] = self._last_result = len(self._steps)
                self._slots[tensor], self._size = self._size, self._size + 1
            self._steps.append(appending_empty(result) if func in _ALLOCATORS else step)
            self.has_operators |= func not in _ALLOCATORS
        return result

    def launch(self, arguments: Sequence[Any], launch: Callable[[list[Any], Links], Step]) -> None:
        """`launch` launches a kernel, and returns the step that does so again, given the arguments but for tensors."""
        recording.recorder, self._is_launching = None, True
        self._steps.append(launch(*self._split(arguments)))
        recording.recorder, self._is_launching = self, False

    def steps_keeping(self, kept: Sequence[int]) -> Iterator[Step]:
        """With steps that free the other tensors, as long as later ones could take their memory."""
        for index, step in enumerate(self._steps):
            yield step
            spent = [slot for slot, last in self._last_uses.items() if last == index and slot not in kept]
            if spent and index < self._last_result:
                yield functools.partial(free, spent)

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], Links]:
        if any(isinstance(item, Tensor) for a in arguments if isinstance(a, (tuple, list)) for item in a):
            raise RuntimeError("a replayed function cannot pass tensors inside a sequence.")
        links = [(position, self.slot_of(a)) for position, a in enumerate(arguments) if isinstance(a, Tensor)]
        self._last_uses.update({slot: len(self._steps) for _, slot in links if slot in self._last_uses})
        return [None if isinstance(a, Tensor) else a for a in arguments], links


def free(slots: list[int], table: list[Any]) -> None:
    for slot in slots:
        table[slot] = None


def _operator_step(func: Any, template: list[Any], links: Links, keywords: Any, several: bool) -> Step:
    if any(isinstance(value, Tensor) for value in keywords.values()):
        raise RuntimeError("a replayed function cannot pass tensors by keyword.")
    store: Any = list.extend if several else list.append
    call = functools.partial(func, **keywords) if keywords else func
    if [position for position, _ in links] != list(range(len(links))):
        return lambda table: store(table, call(*filled(template, links, table)))
    pick, rest = picker([slot for _, slot in links]), template[len(links) :]
    return lambda table: store(table, call(*pick(table), *rest))
