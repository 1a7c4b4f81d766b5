"""Finds the calls, layer, source lines and direction behind a moment on a thread."""

from typing import NamedTuple

from apex.pyprof._calls import Marker
from apex.pyprof._costs.movement import COLLECTIVES
from apex.pyprof._kernel_names import shorten
from apex.pyprof._read.autograd import ACCUMULATIONS
from apex.pyprof._read.naming import is_named, markers_of
from apex.pyprof._read.scopes import ranges_at, stack_at
from apex.pyprof._read.spans import Node, Op, Thread, lineage
from apex.pyprof._read.trace import Trace
from apex.pyprof._rows import Context


class Attribution(NamedTuple):
    """`call` is the run whose kernels are numbered together. `named` lists the operators that gave the context."""

    context: Context
    call: Op | None
    named: list[Op]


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
        if (op is node and node.body) or _is_hook(node, own.named):
            return Attribution(backward, own.call or node, own.named)
        if node.forward is None:
            return Attribution(_named_after(node, backward), node, own.named)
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

    def _as_it_ran(self, thread: Thread, time: int, op: Op | None) -> tuple[Attribution, Node | None, bool]:
        """Also the autograd node around it, and whether that node has called a module, as checkpointing does."""
        chain = lineage(op)
        nodes = [outer for outer in chain if type(outer) is Node]
        node = nodes[-1] if nodes else None
        if node is not None:
            chain = [inner for inner in chain[chain.index(node) + 1 :] if inner.name != node.title]
        marked = markers_of(chain)
        call, markers = marked[-1][0] if marked else None, tuple(marker for _, marker in marked)
        numbers = list(dict.fromkeys(outer.seq for outer in reversed(chain) if outer.seq is not None))

        stack, ranges = stack_at(thread, time), ranges_at(thread, time)
        path, module_start = (ranges.path, ranges.module_start) if ranges.path else (stack.modules, stack.module_start)
        context = Context(
            direction="bprop" if nodes else thread.direction,
            mods=tuple(marker.mod for marker in markers),
            ops=tuple(marker.op for marker in markers),
            markers=markers,
            seq=tuple(numbers[:1]),
            alt_seq=tuple(numbers[:0:-1]),
            layer=ranges.labels if self._has_labels else path,
            path=path,
            trace=stack.trace,
            modules=stack.modules,
            nodes=tuple(outer.title for outer in nodes),
            optimizer=ranges.optimizer,
            origin=self._origins.setdefault(call, len(self._origins)),
        )
        is_recomputed = node is not None and module_start is not None and module_start > node.start
        return Attribution(context, call, chain), node, is_recomputed


def _is_hook(node: Node, chain: list[Op]) -> bool:
    """Whether `chain` only runs during the node, as FSDP's collectives do, and is no part of its gradient."""
    if chain and node.body and chain[0].parent is not node.body and chain[0].name not in ACCUMULATIONS:
        return True
    return not node.function and any(op.name.startswith(COLLECTIVES) for op in chain)


def _named_after(node: Node, context: Context) -> Context:
    """Without a forward call, a node's title still tells a Function's class, or who did the work outside operators."""
    name = shorten(node.function or ("" if context.ops else node.title)).rpartition("::")[2]
    if not is_named(name) or "apex" in context.mods:
        return context
    marker = Marker(name, name, (node.body or node).call)
    return context._replace(
        mods=(marker.mod, *context.mods), ops=(marker.op, *context.ops), markers=(marker, *context.markers)
    )
