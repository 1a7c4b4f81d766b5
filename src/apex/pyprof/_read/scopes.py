"""The Python calls and named ranges that are open at a moment on a thread."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from apex.pyprof._range_names import LAYER, MODULE, STEP
from apex.pyprof._read.spans import Span, Thread, lineage

_FRAME = re.compile(r"(.*)\((\d+)\): ")
_NOT_THE_USERS = re.compile(r"(^|-packages/|/src/)(torch|apex|triton)/|^<frozen|(^|/)(runpy|contextlib)\.py$")
_MODULE_FRAME = "nn.Module: "


class Stack(NamedTuple):
    """The user's source lines, and the classes of the modules."""

    trace: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    module_start: int | None = None


class Ranges(NamedTuple):
    """`until` is when the first of them closes."""

    labels: tuple[str, ...] = ()
    path: tuple[str, ...] = ()
    module_start: int | None = None
    optimizer: str = ""
    until: float = math.inf


Scope = TypeVar("Scope", Stack, Ranges)


def stack_at(thread: Thread, time: int) -> Stack:
    return _remembered(thread.frames.at(time), Stack(), _with_frame)


def ranges_at(thread: Thread, time: int) -> Ranges:
    innermost = thread.ranges.at(time)
    ranges = _remembered(innermost, Ranges(), _with_range)
    if ranges.until <= time:  # ranges need not close in order
        ranges = Ranges()
        for span in lineage(innermost):
            ranges = _with_range(ranges, span) if span.end > time else ranges
    return ranges


def _remembered(span: Span | None, outside: Scope, enter: Callable[[Scope, Span], Scope]) -> Scope:
    """Each span keeps its scope, so the work is that of the spans not seen before."""
    unseen = []
    while span is not None and span.known is None:
        unseen.append(span)
        span = span.parent
    scope = outside if span is None else span.known
    for span in reversed(unseen):
        scope = span.known = enter(scope, span)
    return scope


def _with_frame(stack: Stack, frame: Span) -> Stack:
    if frame.name.startswith(_MODULE_FRAME):
        return Stack(stack.trace, (*stack.modules, frame.name.removeprefix(_MODULE_FRAME)), frame.start)
    if (place := _FRAME.match(frame.name)) and not _NOT_THE_USERS.search(place[1]):
        return stack._replace(trace=(*stack.trace, f"{place[1]}:{place[2]}"))
    return stack


def _with_range(ranges: Ranges, span: Span) -> Ranges:
    labels, path, module_start, optimizer, until = ranges
    if span.name.startswith(LAYER):
        labels += (span.name.removeprefix(LAYER),)
    elif span.name.startswith(MODULE):
        path, module_start = tuple(span.name.removeprefix(MODULE).split(".")), span.start
    else:
        optimizer = span.name.removeprefix(STEP).removesuffix(".step")
    return Ranges(labels, path, module_start, optimizer, min(until, span.end))
