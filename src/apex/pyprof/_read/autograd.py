"""Finds backward in a trace: autograd's nodes and threads, and each node's forward operator."""

import itertools
import re
from collections.abc import Sequence

from apex.pyprof._costs.movement import COLLECTIVE_RECORD, COLLECTIVES
from apex.pyprof._read.spans import NODE, Node, Op, Thread, lineage
from apex.pyprof._read.trace import Trace
from apex.pyprof._rows import UNKNOWN_DIRECTION

# What autograd calls after a node, to fit its gradients to their tensors and add them up.
ACCUMULATIONS = ("aten::sum", "aten::add", "aten::add_", "aten::to", "aten::view", "aten::reshape")
_FUNCTION = re.compile(r"(.+)Backward|torch::autograd::CppNode<(.+)>")
_MOST_THREADS = 16  # that are compared, of those with the same sequence number


def link_autograd(trace: Trace) -> None:
    """The trace's spans must be nested."""
    functions = {op.name for op in trace.ops() if "::" not in op.name}
    for thread in trace.threads.values():
        _complete_nodes(thread, functions)
    ops = trace.ops()
    _link_by_flows(trace)
    _link_by_numbers(ops)
    _direct_threads(trace, [op for op in ops if type(op) is Node])


def _complete_nodes(thread: Thread, functions: set[str]) -> None:
    """Up to PyTorch 1.9 a trace has only the bodies. Each gets the span around it that later releases write."""
    for op in thread.ops.spans:
        if type(op) is Node and op.name.startswith(NODE):
            op.body = next((child for child in op.children if child.name == op.title), None)
            op.function = _function_of(op.title)
    siblings = [[op for op in thread.ops.spans if op.parent is None], *(op.children for op in thread.ops.spans)]
    added = [_node_around(row, place, functions) for row in siblings for place, op in enumerate(row) if _is_bare(op)]
    if added:
        thread.ops.spans[:0] = added  # first, to be outside a body of the same length
        thread.link_ops()


def _is_bare(op: Op) -> bool:
    return op in op.thread.bodies and not any(
        near and near.name == NODE + op.name for near in (op.parent, *op.children)
    )


def _node_around(siblings: Sequence[Op], place: int, functions: set[str]) -> Node:
    """The sums that follow a body are its node's, if another body comes next."""
    body = siblings[place]
    after = next((i for i in range(place + 1, len(siblings)) if siblings[i].name not in ACCUMULATIONS), None)
    last = siblings[after - 1] if after is not None and siblings[after] in body.thread.bodies else body
    node = Node(body.start, last.end, NODE + body.name, thread=body.thread, seq=body.seq, title=body.name, body=body)
    node.forward_thread = body.thread.bodies[body]
    # PyTorch's own nodes had no digit at their end then, so the name alone does not tell a Function's.
    if _function_of(body.name) in functions or "::" in body.name:
        node.function = _function_of(body.name)
    return node


def _function_of(title: str) -> str:
    found = _FUNCTION.fullmatch(title)
    return (found[1] or found[2]) if found else ""


def _can_be_forward(op: Op, node: Node) -> bool:
    """An operator that makes no node has the number of the next that does, which may be missing from the trace."""
    if "::" not in op.name:
        return op.name == _function_of(node.title)
    return not (node.function and op.name.startswith("aten::"))


def _link_by_flows(trace: Trace) -> None:
    for ends in trace.flows.values():
        starts, finishes = (lineage(ends[key].thread.ops.at(ends[key].time)) if key in ends else [] for key in "sf")
        if node := next((op for op in reversed(finishes) if type(op) is Node), None):
            # Not always the innermost: a callee may begin in the same tick.
            numbered = (op for op in reversed(starts) if op.seq is not None and node.seq in (None, op.seq))
            node.forward = next((op for op in numbered if _can_be_forward(op, node)), node.forward)


def _link_by_numbers(ops: list[Op]) -> None:
    """For the nodes that no flow reaches: the latest operator with their number, which each thread counts apart."""
    latest: dict[int | None, dict[Thread, Op]] = {}
    homes: dict[int | None, Thread] = {}
    for op in sorted((op for op in ops if op.seq is not None), key=lambda op: op.start):
        if type(op) is Node:
            recent = itertools.islice(reversed(latest.get(op.seq, {}).values()), _MOST_THREADS)
            op.forward = op.forward or _only_forward(list(recent), op, homes.get(op.forward_thread))
            if op.forward and op.forward_thread:
                homes[op.forward_thread] = op.forward.thread
        elif op not in op.thread.bodies and not _repeats_number(op):
            latest.setdefault(op.seq, {})[op.thread] = op


def _repeats_number(op: Op) -> bool:
    """Whether the number is that of the node or the Function around the operator."""
    outer = op.parent
    return outer is not None and outer.seq == op.seq and (type(outer) is Node or "::" not in outer.name)


def _only_forward(candidates: list[Op], node: Node, home: Thread | None) -> Op | None:
    """Of several threads' operators: the one on the node's own forward thread, or else the one with its name."""
    possible = [op for op in candidates if _can_be_forward(op, node)]
    if len(possible) > 1:
        stem = node.title.partition("Backward")[0].lower()
        named = [op for op in possible if op.name.rpartition("::")[2].replace("_", "").lower() == stem]
        possible = [op for op in possible if op.thread is home] or named
    return possible[0] if len(possible) == 1 else None


def _is_recomputed(op: Op) -> bool:
    return any(type(outer) is Node for outer in lineage(op))


def _direct_threads(trace: Trace, nodes: list[Node]) -> None:
    """Autograd's workers run nothing but backward. A thread that only launches or communicates could serve either."""
    forward = {node.forward.thread for node in nodes if node.forward and not _is_recomputed(node.forward)}
    serving = {node.thread for node in nodes if node.forward and node.forward.thread is not node.thread}
    busy = [thread for thread in trace.threads.values() if thread.ops.spans]
    first = min(busy, key=lambda thread: thread.ops.spans[0].start, default=None)
    for thread in trace.threads.values():
        ops = thread.ops.spans
        if not ops or (nodes and all(op.name.startswith((*COLLECTIVES, COLLECTIVE_RECORD, "nccl:")) for op in ops)):
            thread.direction = UNKNOWN_DIRECTION
        elif thread not in forward and (thread in serving or (type(ops[0]) is Node and thread is not first)):
            thread.direction = "bprop"
