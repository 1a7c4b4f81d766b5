"""Chooses the operator that a cost belongs to, and shares the cost out."""

from collections.abc import Sequence

from apex.pyprof._calls import Call, TensorSpec
from apex.pyprof._costs.products import bias
from apex.pyprof._costs.registry import Cost, Formula, cost_of, formula_for
from apex.pyprof._kernel_names import LAYOUT_MARKS, has_mark
from apex.pyprof._read.attribution import Attribution
from apex.pyprof._read.spans import Op, lineage
from apex.pyprof._rows import Operation, Row

_BIAS_OPERATORS = ("aten::add_", "aten::add", "aten::sum")
_CELLS = ("aten::lstm_cell", "aten::gru_cell")


def formula_of(op: Op) -> Formula | None:
    """None too for an operator that calls itself, as under autocast: the inner call has the real dtypes."""
    if op.known is None:
        repeats = any(child.name == op.name for child in op.children)
        op.known = (None if repeats else formula_for(op.name),)
    return op.known[0]


def owner_of(op: Op) -> Op:
    """Of `op` and those around it: the outermost with a whole formula, or the innermost with any, or else `op`."""
    costed = [(outer, formula) for outer in lineage(op) if (formula := formula_of(outer))]
    return next((outer for outer, formula in costed if formula.whole), costed[-1][0] if costed else op)


class Coster:
    """Makes the operations of one trace, and works out the cost of equal calls once."""

    def __init__(self) -> None:
        self._costs: dict[Call, Cost] = {}

    def operation(self, op: Op, call: Call, attribution: Attribution, on_cpu: bool) -> Operation:
        """`call` is `op`'s, with whatever the kernels have added."""
        formula, context = formula_of(op), attribution.context
        if (cost := self._costs.get(call)) is None:
            cost = self._costs[call] = cost_of(call, formula and formula.function)
        operator, family = op.name, formula.family if formula else ""
        outer = next((named for named in attribution.named if named.name.startswith("aten::")), None)
        if outer is None or not cost.bytes:
            return Operation(context, operator, family, cost)
        if outer.name == "aten::linear" and op.name in _BIAS_OPERATORS and _is_bias(op, outer):
            operator, cost = "bias", cost_of(call, lambda call: bias(call.args[0]))
        elif family == "product" and outer.name == "aten::matmul" and len(operands := outer.call.tensors) > 1:
            cost = cost._replace(params={"A": operands[0].shape, "B": operands[1].shape})
        elif family == "product" and outer.name in _CELLS:
            cost = cost._replace(params={"gemm": _gemm_of(attribution.named, on_cpu), **cost.params})
        return Operation(context, operator, family, cost)


def _is_bias(op: Op, linear: Op) -> bool:
    """An addition in backward accumulates a gradient instead."""
    has_bias = len(linear.call.tensors) > 2
    return has_bias and (op.name == "aten::sum" or linear in lineage(op))


def _gemm_of(chain: list[Op], on_cpu: bool) -> str:
    """Whether a recurrent cell's product takes the input or the hidden state: by its operand, or else by its turn."""
    depth = max(i for i, op in enumerate(chain) if op.name in _CELLS)
    cell, branch = chain[depth], chain[min(depth + 1, len(chain) - 1)]
    given, operands = cell.call.tensors, branch.call.tensors
    if len(given) > 1 and operands and given[0].shape != given[1].shape:
        return "layer" if operands[0].shape == given[0].shape else "recur"
    is_first = branch is next((child for child in cell.children if child.name == branch.name), None)
    return "layer" if is_first != (on_cpu and cell.name == "aten::lstm_cell") else "recur"


def with_lists(call: Call, dtype: str, elements: int | None) -> Call:
    """`call` with its lists of tensors in `dtype`. A first list whose shapes are missing gets `elements`."""
    arguments = [[TensorSpec(t.shape, dtype) for t in a] if type(a) is list else a for a in call.args]
    if elements is not None and arguments[:1] == [[]]:
        arguments[0] = [TensorSpec((elements,), dtype)]
    return Call(call.name, tuple(arguments))


def share_out(operation: Operation, rows: Sequence[Row]) -> None:
    """The longest of an operation's kernels bears its cost, unless it only changes a layout."""
    operation.duration = sum(row.duration for row in rows)
    for row in rows:
        row.operation = operation
    longest = max(rows, key=lambda row: (not has_mark(row.name, LAYOUT_MARKS), row.duration))
    longest.bears_cost = True
