"""A row for each operator of a trace without kernels. No time is in two rows, and none is left out."""

import collections
import re

from apex.pyprof._read.attribution import Attributor
from apex.pyprof._read.costing import Coster, formula_of, share_out
from apex.pyprof._read.spans import NODE, Node, Op
from apex.pyprof._read.trace import Trace
from apex.pyprof._rows import Row

# Views and allocations. Their time goes to the operator that called them.
_BOOKKEEPING = re.compile(
    r"detach_?|aten::(empty\w*|new_empty\w*|as_strided_?|t|transpose|permute|(_unsafe_)?view(_as)?|_?reshape\w*|expand(_as)?"
    r"|(un)?squeeze_?|select|slice|narrow|(unsafe_)?(split\w*|chunk)|unbind|(un)?flatten|detach_?|alias|resize_(as_)?|to"
    r"|contiguous|result_type|resolve_\w+|lift_fresh|item|_local_scalar_dense|is_nonzero|broadcast_tensors|m[TH]|numpy_T)"
)
# Operators that only pass their work on. Their own time goes to the longest row inside them.
_WRAPPERS = re.compile(
    rf"{NODE}.*|torch::autograd::.*|{_BOOKKEEPING.pattern}"
    r"|aten::(linear|matmul|einsum|conv\w*|\w+_convolution_backward|\w+_norm|_batch_norm_impl_index|(log_|_safe_)?softmax|\w*pool\dd|\w+_cell"
    r"|cross_entropy_loss|nll_loss(_nd|2d)?|_?scaled_dot_product_attention\w*|embedding_backward|_to_copy|type_as"
    r"|(new_)?(zeros|ones|full)(_like)?|stack|square|relu6|selu|_foreach_\w+)"
)


def cpu_rows(trace: Trace) -> list[Row]:
    timed = [pair for thread in trace.threads.values() for pair in _timed_operators(thread.ops.spans)]
    attributor, coster, rows = Attributor(trace), Coster(), []
    counts: dict[Op | None, int] = collections.Counter()
    for op, duration in sorted(timed, key=lambda pair: pair[0].start):
        attribution = attributor.attribute(op.thread, op.start, op)
        operation, call = coster.operation(op, op.call, attribution, on_cpu=True), attribution.call or op
        name = op.name.removeprefix(NODE)
        rows.append(Row(operation, name, name, duration, tid=op.thread.tid, sub=counts[call]))
        counts[call] += 1
        share_out(operation, rows[-1:])
    return rows


def _timed_operators(ops: list[Op]) -> list[tuple[Op, int]]:
    """`ops` is in order of starting, so going backwards meets each operator after all that it called."""
    covered: set[Op] = set()  # those inside an operator whose formula stands for them
    for op in ops:
        if op in covered or _is_costed_whole(op):
            covered.update(op.children)
    durations: dict[Op, int] = {}
    inside: dict[Op, tuple[int, Op]] = {}  # the time in an operator's rows, and the longest of them
    for op in reversed(ops):
        if op in covered:
            continue
        found = [inside.pop(child) for child in op.children if child in inside]
        taken = sum(time for time, _ in found)
        if not found and op.parent is not None and _BOOKKEEPING.fullmatch(op.name):
            continue
        rest = max(0, op.end - op.start - taken)
        longest = max((row for _, row in found), key=durations.__getitem__, default=op)
        if not _passes_work_on(op):
            longest = op
        durations[longest] = durations.get(longest, 0) + rest
        inside[op] = taken + rest, longest
    return list(reversed(durations.items()))


def _passes_work_on(op: Op) -> bool:
    is_pytorchs_body = type(op.parent) is Node and op.parent.body is op and not op.parent.function
    return is_pytorchs_body or bool(_WRAPPERS.fullmatch(op.name)) or any(child.name == op.name for child in op.children)


def _is_costed_whole(op: Op) -> bool:
    """On the CPU a list's operator calls one for each tensor, and those have the shapes and dtypes that it lacks."""
    return formula_of(op) is not None and not (op.name.startswith("aten::_foreach") and op.children)
