"""Sorts a trace's events by kind and thread, and keeps only what later stages need."""

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from apex.pyprof import _range_names
from apex.pyprof._calls import read_marker
from apex.pyprof._read.arguments import CallReader
from apex.pyprof._read.files import BadInput, Text
from apex.pyprof._read.json_stream import events_of
from apex.pyprof._read.spans import MOST_CALL_DEPTH, MOST_OPERATOR_DEPTH, Op, Span, Thread

MOST_EVENTS = 20_000_000
NODE = "autograd::engine::evaluate_function: "


class Kernel(NamedTuple):
    """Also a copy or a fill, which has no grid."""

    start: int
    end: int
    name: str
    device: int
    stream: int
    correlation: int | None
    external: int | None
    grid: tuple[int, ...]
    block: tuple[int, ...]


class Moment(NamedTuple):
    """A time on a thread of the host."""

    thread: Thread
    time: int


@dataclass
class Trace:
    """The host's spans, the device's activities, and what links the two."""

    threads: dict[Any, Thread] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    copies: list[Kernel] = field(default_factory=list)
    launches: dict[int | None, Moment] = field(default_factory=dict)  # by correlation
    by_external: dict[int | None, Op] = field(default_factory=dict)
    waits: list[Moment] = field(default_factory=list)
    windows: list[int] = field(default_factory=list)  # when the profiler was started
    cards: dict[int, str] = field(default_factory=dict)
    list_sizes: dict[int, int] = field(default_factory=dict)  # see `_capture.list_sizes`
    has_labels: bool = False


def collect(text: Text) -> Trace:
    """The trace in `text`, with its spans nested. Raises `BadInput`."""
    collector, metadata, count = _Collector(), dict[str, Any](), 0
    try:
        for count, event in enumerate(events_of(text, metadata), 1):
            if count > MOST_EVENTS:
                raise BadInput(f"it has more than the limit of {MOST_EVENTS:,} events. Profile fewer steps")
            collector.add(event)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        raise BadInput(f"event {count} is not as torch.profiler writes them: {cause}") from None
    trace = collector.trace
    if count and not (trace.threads or trace.kernels or trace.copies or "schemaVersion" in metadata):
        raise BadInput("it is a trace, but not from torch.profiler: it has no operator or kernel events")
    try:
        cards = enumerate(metadata.get("deviceProperties") or ())
        trace.cards = {int(card.get("id", i)): (card.get("name") or "").strip() for i, card in cards}
        trace.list_sizes = {int(blocks): int(size) for blocks, size in metadata.get(_range_names.LIST_SIZES, ())}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise BadInput("its metadata is not as torch.profiler writes it") from None
    collector.link()
    return trace


def _nanoseconds(microseconds: Any) -> int:
    if not -(2**63) < microseconds < 2**63:
        raise ValueError
    return round(microseconds * 1000)


def _optional(number: Any) -> int | None:
    return None if number is None else int(number)


class _Collector:
    def __init__(self) -> None:
        self.trace, self._calls = Trace(), CallReader()
        self._flows: dict[Any, dict[str, Moment]] = {}
        self._extents: dict[Any, tuple[int, ...]] = {}
        self._handlers = {
            "cpu_op": self._operator,
            "user_annotation": self._range,
            "python_function": self._frame,
            "kernel": self._kernel,
            "trace": lambda event, start, end, name: self.trace.windows.append(start),
            **dict.fromkeys(("gpu_memcpy", "gpu_memset"), self._copy),
            **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime"), self._runtime),
        }
        old_names = {"operator": "cpu_op", "runtime": "cuda_runtime", "memcpy": "gpu_memcpy", "memset": "gpu_memset"}
        self._handlers |= {old: self._handlers[new] for old, new in old_names.items()}

    def add(self, event: dict[str, Any]) -> None:
        phase, category = event.get("ph"), event.get("cat", "").lower()
        if phase == "X" and (handler := self._handlers.get(category)):
            start = _nanoseconds(event["ts"])
            handler(event, start, start + max(0, _nanoseconds(event["dur"])), sys.intern(event["name"]))
        elif category == "fwdbwd":
            self._flows.setdefault(event["id"], {})[event["ph"]] = Moment(
                self._thread(event), _nanoseconds(event["ts"])
            )

    def link(self) -> None:
        """Nests the spans, and points each autograd node at its forward operator."""
        for thread in self.trace.threads.values():
            thread.ops.link(MOST_OPERATOR_DEPTH)
            thread.ranges.link(MOST_CALL_DEPTH)
            thread.frames.link(MOST_CALL_DEPTH)
            for op in thread.ops.spans:
                if op.parent is not None:
                    op.parent.children = op.parent.children or []
                    op.parent.children.append(op)
        self._link_by_numbers()
        for ends in self._flows.values():
            forward, node = (ends[key].thread.ops.at(ends[key].time) if key in ends else None for key in "sf")
            while forward is not None and forward.seq is None:  # a callee that began in the same tick
                forward = forward.parent
            while node is not None and not node.name.startswith(NODE):
                node = node.parent
            if node is not None and forward is not None:
                node.forward = forward

    def _link_by_numbers(self) -> None:
        """For the nodes that no flow reaches: the latest forward operator with their sequence number."""
        latest: dict[int | None, Op] = {}
        numbered = (op for thread in self.trace.threads.values() for op in thread.ops.spans if op.seq is not None)
        for op in sorted(numbered, key=lambda op: op.start):
            if op.name.startswith(NODE):
                op.forward = latest.get(op.seq)
            elif op.parent is None or op.parent.name != NODE + op.name:
                latest[op.seq] = op

    def _thread(self, event: dict[str, Any]) -> Thread:
        key = event.get("pid"), event.get("tid")
        if (thread := self.trace.threads.get(key)) is None:
            digits = str(key[1]).removesuffix(".0")  # some tracks have names
            thread = self.trace.threads[key] = Thread(int(digits) if digits.removeprefix("-").isdecimal() else 0)
        return thread

    def _operator(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        facts, thread = event.get("args") or {}, self._thread(event)
        seq = _optional(facts.get("Sequence number"))
        op = Op(start, end, name, None, None, self._calls.read(name, facts), thread, None if seq == -1 else seq)
        thread.ops.spans.append(op)
        if external := _optional(facts.get("External id")):
            self.trace.by_external[external] = op

    def _range(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        name, thread = _range_names.decode(name), self._thread(event)
        if name.startswith(_range_names.CALL) and (call := read_marker(name.removeprefix(_range_names.CALL))):
            thread.ops.spans.append(Op(start, end, call.name, call=call, thread=thread))
        else:
            self.trace.has_labels |= name.startswith(_range_names.LAYER)
            thread.ranges.spans.append(Span(start, end, name))

    def _frame(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        self._thread(event).frames.spans.append(Span(start, end, sys.intern(name.partition(" at 0x")[0])))

    def _runtime(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        moment = Moment(self._thread(event), start)
        if name.endswith("Synchronize"):
            self.trace.waits.append(moment)
        elif (correlation := _optional((event.get("args") or {}).get("correlation"))) is not None:
            self.trace.launches[correlation] = moment

    def _kernel(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        self.trace.kernels.append(self._on_device(event.get("args") or {}, start, end, name))

    def _copy(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        self.trace.copies.append(self._on_device(event.get("args") or {}, start, end, name))

    def _on_device(self, facts: dict[str, Any], start: int, end: int, name: str) -> Kernel:
        extents = [(*map(int, facts.get(key, (0, 0, 0))), 1, 1, 1)[:3] for key in ("grid", "block")]
        grid, block = (self._extents.setdefault(extent, extent) for extent in extents)
        links = _optional(facts.get("correlation")), _optional(facts.get("External id", facts.get("external id")))
        return Kernel(start, end, name, int(facts.get("device", 0)), int(facts.get("stream", 0)), *links, grid, block)
