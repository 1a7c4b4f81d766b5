"""Stretches of time on one thread, and which lie inside which."""

import bisect
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from apex.pyprof._calls import Call
from apex.pyprof._read.files import BadInput

NODE = "autograd::engine::evaluate_function: "
MOST_OPERATOR_DEPTH = 256
# A row takes time for each operator around it. Real traces average under 10.
MOST_MEAN_DEPTH, DEPTH_GRACE = 32, 2**18
MOST_CALL_DEPTH = 2000  # twice Python's recursion limit


@dataclass(slots=True, eq=False)
class Span:
    """Times are in nanoseconds. `known` is for whatever a later stage derives from the span and those around it."""

    start: int
    end: int
    name: str
    parent: Any = None
    known: Any = None


@dataclass(slots=True, eq=False)
class Op(Span):
    """A run of an operator or of a wrapped callable."""

    call: Call = field(default=Call(""))
    thread: Any = None
    seq: int | None = None
    children: "list[Op] | tuple[()]" = ()


@dataclass(slots=True, eq=False)
class Node(Op):
    """All that autograd does for one node: its body, an operator named `title`, and the sums and hooks around that."""

    title: str = ""
    forward_thread: int | None = None  # in the profiler's own numbering
    function: str = ""  # the class of the autograd Function, if it is known to be of one
    forward: Op | None = None
    body: Op | None = None


Kind = TypeVar("Kind", bound=Span)


class Nest(Generic[Kind]):
    """Spans of one kind. Once all are appended, `link` makes them searchable by time."""

    def __init__(self) -> None:
        self.spans: list[Kind] = []
        self.total_depth = 0
        self._starts: list[int] = []

    def link(self, most_depth: int) -> None:
        """Sorts the spans, and gives each the innermost one that was open at its start as its parent."""
        self.spans.sort(key=lambda span: (span.start, -span.end))
        self._starts = [span.start for span in self.spans]
        self.total_depth = 0
        stack: list[Kind] = []
        for span in self.spans:
            while stack and stack[-1].end <= span.start:
                stack.pop()
            span.parent = stack[-1] if stack else None
            stack.append(span)
            self.total_depth += len(stack)
            if len(stack) > most_depth:
                raise BadInput(f"its events are nested deeper than the limit of {most_depth}")

    def at(self, time: int) -> Kind | None:
        """The innermost span that is open at `time`."""
        index = bisect.bisect_right(self._starts, time)
        span = self.spans[index - 1] if index else None
        while span is not None and span.end <= time and span.start != time:
            span = span.parent
        return span


def lineage(span: Kind | None) -> list[Kind]:
    """`span` and those around it, outermost first."""
    found = []
    while span is not None:
        found.append(span)
        span = span.parent
    return found[::-1]


@dataclass(eq=False)
class Thread:
    """Three nests, because a range opens in one Python call and closes in another."""

    tid: int
    direction: str = "fprop"  # of what it runs outside autograd's nodes
    bodies: dict[Op, int | None] = field(default_factory=dict)  # of autograd's nodes, with their forward threads
    ops: Nest[Op] = field(default_factory=Nest)
    ranges: Nest[Span] = field(default_factory=Nest)
    frames: Nest[Span] = field(default_factory=Nest)

    def link_ops(self) -> None:
        self.ops.link(MOST_OPERATOR_DEPTH)
        for op in self.ops.spans:
            op.children = ()
            if op.parent is not None:
                op.parent.children = op.parent.children or []
                op.parent.children.append(op)
