"""Runs the host side of an operation once per signature, and from then on repeats only its allocations and launches.

Working out tilings, grids and keys costs more host time than the launches themselves, and on all but the largest
inputs more than the kernels do.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from apex._kernels.launch.launcher import Bound, recording
from apex._runtime.signatures import remembered
from apex._runtime.torch_private import dispatch_modes
from apex._runtime.torch_private.profiling import profiler
from apex._runtime.torch_private.shortcuts import appending_empty

Step = Callable[[list[Any]], None]  # takes the table of tensors: the arguments, then each result in turn

PLAIN_CALLS = 8  # recording costs about as much host time as this many replays save, and a shape may never come again

_ALLOCATORS = (torch.empty, torch.empty_like, Tensor.new_empty, Tensor.new_empty_strided)


class _Script:
    """What is known of a function for one signature."""

    calls = 0
    recorded: tuple[list[Step], Callable[[list[Any]], Any]] | None = None  # its steps, and what picks its results


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function whose course depends only on its arguments, and not on the values in its tensors.

    Arguments are positional: tensors, or hashable values that hold none. It returns a tensor, or a tuple of several
    tensors or None. It may launch kernels, and call operators that return tensors.
    """
    script_for = remembered(lambda *_: _Script()).of

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if dispatch_modes():  # selective checkpointing must see the same operators each time
            return function(*arguments)
        script = script_for(arguments)
        if script.recorded is None:
            script.calls += 1
            if script.calls <= PLAIN_CALLS:
                return function(*arguments)
            result, script.recorded = _record(function, arguments)
            return result
        steps, pick_results = script.recorded
        table = [*arguments, None]
        for step in steps:
            step(table)
        return pick_results(table)

    return call


def _record(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    # New objects, so that a tensor given twice is still two arguments.
    recorder = recording.recorder = _Recorder([a.detach() if isinstance(a, Tensor) else a for a in arguments])
    try:
        with recorder:
            result = function(*recorder.table[:-1])
    finally:
        recording.recorder = None
    slots = map(recorder.slot_of, result if isinstance(result, tuple) else (result,))
    return result, (recorder.steps, operator.itemgetter(*slots))


class _Recorder(TorchFunctionMode):
    def __init__(self, arguments: list[Any]) -> None:
        super().__init__()
        self.table: list[Any] = [*arguments, None]
        self.steps: list[Step] = []
        self._is_launching = False

    def slot_of(self, tensor: Tensor | None) -> int:
        for slot in reversed(range(len(self.table))):
            if self.table[slot] is tensor:
                return slot
        raise RuntimeError(
            "a replayed function has used a tensor that is neither an argument nor an operator's result."
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made = result if type(result) is tuple else (result,)
        if made and isinstance(made[0], Tensor) and not self._is_launching:
            step = _operator_step(func, *self._split(args), kwargs or {}, made is result)
            self.steps.append(appending_empty(result) if func in _ALLOCATORS else step)
            self.table += made
        return result

    def launch(self, kernel: Bound, device: torch.device, grid: tuple[int, ...], arguments: Sequence[Any]) -> None:
        recording.recorder, self._is_launching = None, True
        compiled = kernel(device, grid, *arguments)
        recording.recorder, self._is_launching = self, False
        if compiled is None:
            self.steps.append(_uncompiled_step(functools.partial(kernel, device, grid), *self._split(arguments)))
        else:
            self.steps.append(_launch_step(kernel, compiled, (*grid, 1, 1)[:3], *self._split(arguments)))

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[tuple[int, int]]]:
        """The arguments without their tensors, and for each tensor its position there and its slot in the table."""
        if any(isinstance(item, Tensor) for a in arguments if isinstance(a, (tuple, list)) for item in a):
            raise RuntimeError("a replayed function cannot pass tensors inside a sequence.")
        links = [(position, self.slot_of(a)) for position, a in enumerate(arguments) if isinstance(a, Tensor)]
        return [None if isinstance(a, Tensor) else a for a in arguments], links


def _filled(template: list[Any], links: list[tuple[int, int]], table: list[Any]) -> list[Any]:
    arguments = template.copy()
    for position, slot in links:
        arguments[position] = table[slot]
    return arguments


def _operator_step(func: Any, template: list[Any], links: list[tuple[int, int]], keywords: Any, several: bool) -> Step:
    if any(isinstance(value, Tensor) for value in keywords.values()):
        raise RuntimeError("a replayed function cannot pass tensors by keyword.")
    store: Any = list.extend if several else list.append
    call = functools.partial(func, **keywords) if keywords else func
    if not links:
        return lambda table: store(table, call(*template))
    if len(links) == 1 and links[0][0] == 0:
        slot, rest = links[0][1], template[1:]
        return lambda table: store(table, call(table[slot], *rest))
    return lambda table: store(table, call(*_filled(template, links, table)))


def _uncompiled_step(launch: Any, template: list[Any], links: list[tuple[int, int]]) -> Step:
    return lambda table: launch(*_filled(template, links, table))


def _launch_step(
    kernel: Bound, compiled: Any, grid: tuple[int, ...], template: list[Any], links: list[tuple[int, int]]
) -> Step:
    def step(table: list[Any]) -> None:
        values = template.copy()
        for position, slot in links:
            values[position] = table[slot].data_ptr()
        if profiler._is_profiler_enabled:
            with kernel.profiler_range(_filled(template, links, table)):
                compiled(grid, values)
        else:
            compiled(grid, values)

    return step
