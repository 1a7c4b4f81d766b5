"""Sorts a trace's events by kind and thread, and keeps only what later stages need."""

import re
import sys
from typing import Any

from apex.pyprof import _range_names
from apex.pyprof._calls import read_marker
from apex.pyprof._costs.movement import COLLECTIVE_RECORD
from apex.pyprof._range_names import CALL, LAYER, MODULE, STEP
from apex.pyprof._read.arguments import CallReader
from apex.pyprof._read.damage import LOST, Damage
from apex.pyprof._read.files import BadInput, Text
from apex.pyprof._read.json_stream import events_of
from apex.pyprof._read.lost_times import drop_lost_times
from apex.pyprof._read.spans import NODE, Node, Op, Span, Thread
from apex.pyprof._read.trace import Kernel, Moment, Trace

MOST_EVENTS = 20_000_000
_WRONG_FIELD = (AttributeError, KeyError, OverflowError, TypeError, ValueError)
_BODY = re.compile(r"\w+Backward\d*|torch::autograd::(AccumulateGrad|CopyBackwards|CopySlices|GraphRoot|CppNode<.*)")


def collect(text: Text, damage: Damage) -> Trace:
    """The trace in `text`, with its spans nested. Raises `BadInput`."""
    collector, metadata, count = _Collector(), dict[str, Any](), 0
    for count, event in enumerate(events_of(text, metadata, damage), 1):
        if count > MOST_EVENTS:
            raise BadInput(f"it has more than the limit of {MOST_EVENTS:,} events. Profile fewer steps")
        try:
            collector.add(event)
        except _WRONG_FIELD as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            damage.add(LOST, f"event {count} is not as torch.profiler writes them: {cause}")
    trace = collector.trace
    if (count or damage.causes) and not (trace.threads or trace.kernels or trace.copies or "schemaVersion" in metadata):
        foreign = "it is a trace, but not from torch.profiler: it has no operator or kernel events"
        raise BadInput(next(iter(damage.causes.values()), foreign))
    try:
        cards = enumerate(metadata.get("deviceProperties") or metadata.get("computeProperties") or ())
        trace.cards = {_integer(card.get("id"), i): " ".join((card.get("name") or "").split()) for i, card in cards}
        trace.list_sizes = {int(blocks): int(size) for blocks, size in metadata.get(_range_names.LIST_SIZES) or ()}
    except _WRONG_FIELD:
        damage.add(LOST, "its metadata is not as torch.profiler writes it")
    collector.keep_functions()
    drop_lost_times(trace, damage)
    trace.nest()
    return trace


def _nanoseconds(microseconds: Any) -> int:
    if type(microseconds) is str:
        microseconds = float(microseconds)
    if not -(2**63) < microseconds < 2**63:
        raise ValueError
    whole = int(microseconds)  # a float cannot hold the nanoseconds since 1970
    return 1000 * whole + round(1000 * (microseconds - whole))


def _integer(value: Any, default: Any = None) -> Any:
    """An event is worth having without any one of its numbers."""
    try:
        return number if value is not None and abs(number := int(value)) < 2**64 else default
    except _WRONG_FIELD:
        return default


class _Collector:
    def __init__(self) -> None:
        self.trace, self._calls = Trace(), CallReader()
        self._threads: dict[Any, Thread] = {}
        self._extents: dict[Any, tuple[int, ...]] = {}
        self._functions_or_ranges: list[tuple[Op, int | None]] = []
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
            handler(event, start, start + _nanoseconds(event["dur"]), sys.intern(event["name"]))
        elif category == "fwdbwd":
            moment = Moment(self._thread(event), _nanoseconds(event["ts"]))
            self.trace.flows.setdefault(event["id"], {})[event["ph"]] = moment
        elif category in self._handlers and phase is None:
            raise KeyError("ph")

    def keep_functions(self) -> None:
        """Old releases file a script's ranges as operators. Without a number, only its node tells a Function."""
        bodies = {body.name for thread in self.trace.threads.values() for body in thread.bodies}
        for op, external in self._functions_or_ranges:
            if f"{op.name}Backward" in bodies:
                self._keep(op, external)

    def _thread(self, event: dict[str, Any]) -> Thread:
        pid, tid = key = event.get("pid"), event.get("tid")
        if (thread := self._threads.get(key)) is None:
            number = _integer(tid)  # some tracks have names, and old releases put only some numbers in quotes
            same = _integer(pid, pid), tid if number is None else number
            thread = self._threads[key] = self.trace.threads.setdefault(same, Thread(number or 0))
        return thread

    def _operator(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        if name.startswith((LAYER, STEP)):
            return self._range(event, start, end, name)
        facts, thread = event.get("args") or {}, self._thread(event)
        seq, forward_thread = _integer(facts.get("Sequence number")), _integer(facts.get("Fwd thread id"))
        fields = start, end, name, None, None, self._calls.read(name, facts), thread, None if seq == -1 else seq
        external = _integer(facts.get("External id"))
        if name.startswith(NODE):
            return self._keep(Node(*fields, (), name.removeprefix(NODE), forward_thread), external)
        op = Op(*fields)
        if not name.startswith("aten::") and (_BODY.fullmatch(name) if forward_thread is None else forward_thread > 0):
            thread.bodies[op] = forward_thread
        elif op.seq is None and ("Trace name" in facts or event["cat"] == "Operator") and not _is_operator(name):
            return self._functions_or_ranges.append((op, external))
        return self._keep(op, external)

    def _keep(self, op: Op, external: int | None) -> None:
        op.thread.ops.spans.append(op)
        if external:
            self.trace.by_external[external] = op

    def _range(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        name, thread = _range_names.decode(name), self._thread(event)
        if name.startswith(CALL) and (call := read_marker(name.removeprefix(CALL))):
            thread.ops.spans.append(Op(start, end, call.name, call=call, thread=thread))
        elif name.startswith((LAYER, MODULE, STEP)):
            self.trace.has_labels |= name.startswith(LAYER)
            thread.ranges.spans.append(Span(start, end, name))

    def _frame(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        self._thread(event).frames.spans.append(Span(start, end, sys.intern(name.partition(" at 0x")[0])))

    def _runtime(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        if name.endswith("Synchronize"):
            self.trace.waits.append(Moment(self._thread(event), start))
        elif (correlation := _integer((event.get("args") or {}).get("correlation"))) is not None:
            # Half a microsecond in: an operator that ended in the tick of the launch's start did not make it.
            self.trace.launches[correlation] = Moment(self._thread(event), start + min(500, max(0, end - start) // 2))

    def _kernel(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        self.trace.kernels.append(self._on_device(event, start, end, name))

    def _copy(self, event: dict[str, Any], start: int, end: int, name: str) -> None:
        self.trace.copies.append(self._on_device(event, start, end, name))

    def _on_device(self, event: dict[str, Any], start: int, end: int, name: str) -> Kernel:
        facts = event.get("args") or {}
        device, stream = _integer(facts.get("device"), _integer(event.get("pid"), 0)), _integer(facts.get("stream"), 0)
        links = _integer(facts.get("correlation")), _integer(facts.get("External id", facts.get("external id")))
        return Kernel(
            start, end, name, device, stream, *links, *(self._extent(facts.get(k)) for k in ("grid", "block"))
        )

    def _extent(self, sizes: Any) -> tuple[int, ...]:
        extent = (*(_integer(size, 0) for size in sizes[:3]), 1, 1, 1)[:3] if type(sizes) is list else (0, 0, 0)
        return self._extents.setdefault(extent, extent)


def _is_operator(name: str) -> bool:
    return "::" in name or name.startswith((COLLECTIVE_RECORD, "nccl:", "gloo:", "triton_"))
