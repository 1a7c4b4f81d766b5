"""Finds the calls, layer, source lines and direction behind a moment on a thread."""

import re
from typing import NamedTuple

from apex.pyprof._range_names import LAYER, MODULE
from apex.pyprof._read.events import NODE, Trace
from apex.pyprof._read.naming import markers_of
from apex.pyprof._read.spans import Op, Span, Thread, lineage
from apex.pyprof._rows import Context

_FRAME = re.compile(r"(.*)\((\d+)\): ")
_NOT_THE_USERS = re.compile(r"(^|-packages/|/src/)(torch|apex|triton)/|^<frozen|(^|/)(runpy|contextlib)\.py$")
_MODULE_FRAME = "nn.Module: "
_STEP = re.compile(r"Optimizer\.step#(.*)\.step")


class Attribution(NamedTuple):
    """`call` is the run whose kernels are numbered together. `named` lists the operators that gave the context."""

    context: Context
    call: Op | None
    named: list[Op]


class _Stack(NamedTuple):
    trace: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    module_start: int | None = None


class Attributor:
    """Gives the contexts of one trace, and numbers the calls that they come from."""

    def __init__(self, trace: Trace) -> None:
        self._has_labels = trace.has_labels
        self._origins: dict[Op | None, int] = {None: 0}

    def attribute(self, thread: Thread, time: int, op: Op | None) -> Attribution:
        """`op` is the innermost operator at `time`."""
        own, node, is_recomputed = self._as_it_ran(thread, time, op)
        if node is None or is_recomputed:
            return own
        backward = own.context._replace(seq=() if node.seq is None else (node.seq,))
        if node.forward is None:
            return Attribution(backward, node, own.named)
        forward = self._as_it_ran(node.forward.thread, node.forward.start, node.forward)[0]
        context = forward.context._replace(direction="bprop", seq=backward.seq, nodes=backward.nodes)
        # A Function's backward is free to call anything, so there the calls that it made are named too.
        if "::" not in node.forward.name:
            outer = Context() if "apex" in backward.mods else context
            context = context._replace(
                mods=outer.mods + backward.mods, ops=outer.ops + backward.ops, markers=outer.markers + backward.markers
            )
            return Attribution(context, node, own.named)
        return Attribution(context, node, forward.named)

    def _as_it_ran(self, thread: Thread, time: int, op: Op | None) -> tuple[Attribution, Op | None, bool]:
        """Also the autograd node around it, and whether that node has called a module, as checkpointing does."""
        chain = lineage(op)
        nodes = [outer for outer in chain if outer.name.startswith(NODE)]
        node = nodes[-1] if nodes else None
        if node is not None:
            chain = [inner for inner in chain[chain.index(node) + 1 :] if NODE + inner.name != node.name]
        marked = markers_of(chain)
        call, markers = marked[-1][0] if marked else None, tuple(marker for _, marker in marked)
        numbers = list(dict.fromkeys(outer.seq for outer in reversed(chain) if outer.seq is not None))

        stack = _stack_of(thread.frames.at(time))
        labels, path, optimizer, module_start = [], stack.modules, "", stack.module_start
        for span in lineage(thread.ranges.at(time)):
            if span.end <= time:
                continue  # ranges need not close in order
            if span.name.startswith(LAYER):
                labels.append(span.name.removeprefix(LAYER))
            elif span.name.startswith(MODULE):
                path, module_start = tuple(span.name.removeprefix(MODULE).split(".")), span.start
            elif step := _STEP.fullmatch(span.name):
                optimizer = step[1]

        context = Context(
            direction="bprop" if nodes else "fprop",
            mods=tuple(marker.mod for marker in markers),
            ops=tuple(marker.op for marker in markers),
            markers=markers,
            seq=tuple(numbers[:1]),
            alt_seq=tuple(numbers[:0:-1]),
            layer=tuple(labels) if self._has_labels else path,
            path=path,
            trace=stack.trace,
            modules=stack.modules,
            nodes=tuple(outer.name.removeprefix(NODE) for outer in nodes),
            optimizer=optimizer,
            origin=self._origins.setdefault(call, len(self._origins)),
        )
        is_recomputed = node is not None and module_start is not None and module_start > node.start
        return Attribution(context, call, chain), node, is_recomputed


def _stack_of(frame: Span | None) -> _Stack:
    """Each frame remembers its stack, so the work is that of the frames not seen before."""
    unseen = []
    while frame is not None and frame.known is None:
        unseen.append(frame)
        frame = frame.parent
    stack = _Stack() if frame is None else frame.known
    for frame in reversed(unseen):
        if frame.name.startswith(_MODULE_FRAME):
            stack = _Stack(stack.trace, (*stack.modules, frame.name.removeprefix(_MODULE_FRAME)), frame.start)
        elif (place := _FRAME.match(frame.name)) and not _NOT_THE_USERS.search(place[1]):
            stack = stack._replace(trace=(*stack.trace, f"{place[1]}:{place[2]}"))
        frame.known = stack
    return stack
