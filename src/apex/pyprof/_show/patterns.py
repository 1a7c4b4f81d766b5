"""Finds the rows that each hint is about."""

import math
import operator
import re
from collections.abc import Iterator

from apex._ops.dense.operation import SMALL as SMALL_DENSE
from apex._ops.group_norm.operation import SMALL as SMALL_GROUP_NORM
from apex._ops.row_norm.operation import SMALL_FOR_OPERATOR as SMALL_ROW_NORM
from apex.pyprof._costs.registry import MATRIX_FAMILIES
from apex.pyprof._kernel_names import LAYOUT_MARKS, has_mark
from apex.pyprof._rows import Row
from apex.pyprof._show.roofline import Roofline

MANY_CLASSES, MANY_LOGITS = 1024, 2**22
_ADDITIONS = ("aten::add", "aten::add_")
_HALVES = ("float16", "bfloat16")
_FUSED_OPTIMIZERS = {
    **dict.fromkeys(("adam", "adamw"), "FusedAdam"),
    **{"sgd": "FusedSGD", "lamb": "FusedLAMB", "adagrad": "FusedAdagrad", "novograd": "FusedNovoGrad"},
}
# A letter for each kind of call, so that a sequence of calls can be searched as text.
_KINDS = {
    "c": "to type_as float half bfloat16 contiguous clone reshape flatten copy",
    "p": "pow square",
    "m": "mean",
    "r": "rsqrt sqrt",
    "a": "add",
    "x": "mul div _foreach_mul",
    "k": "masked_fill where tril triu ones eq logical_not bitwise_not full dropout",
    "b": "bmm matmul baddbmm einsum",
    "s": "softmax",
    "l": "linear",
    "g": "gelu",
    "n": "norm linalg_vector_norm linalg_norm",
    "N": "_foreach_norm",
    "z": "stack reciprocal clamp",
    "S": "log_softmax",
    "L": "nll_loss",
    "C": "cross_entropy",
}
_LETTERS = {op: letter for letter, ops in _KINDS.items() for op in ops.split()}


class Calls:
    """The forward calls in order, each with its rows, forward and backward. Our own are left out of every hint."""

    def __init__(self, rows: list[Row], roofline: Roofline) -> None:
        self.rows, self.roofline = [row for row in rows if "apex" not in row.operation.context.mods], roofline
        self._rows: dict[int, list[Row]] = {}
        for row in rows:
            context = row.operation.context
            # In backward an addition sums the gradients of several uses, which no fused layer would spare.
            is_backward_part = context.origin in self._rows and row.operation.operator not in _ADDITIONS
            if context.origin and (context.direction == "fprop" or is_backward_part):
                self._rows.setdefault(context.origin, []).append(row)
        self._calls = list(self._rows.values())
        self._text = "".join(_letter(call[0]) for call in self._calls)

    def matching(self, pattern: str) -> Iterator[list[Row]]:
        for match in re.finditer(pattern, self._text):
            yield [row for call in self._calls[match.start() : match.end()] for row in call]

    def of(self, op: str, least_elements: int) -> list[Row]:
        calls = (call for call in self._calls if _op(call[0]) == op)
        return [row for call in calls if math.prod(_shape(call)) >= least_elements for row in call]


def _op(row: Row) -> str:
    """Empty inside an autograd Function or a fused layer, whose author has already chosen the operators."""
    context = row.operation.context
    if not context.ops or "apex" in context.mods or any(map(operator.eq, context.mods, context.ops)):
        return ""
    return "" if context.modules and context.modules[-1].startswith("Fused") else context.ops[-1]


def _letter(row: Row) -> str:
    if row.operation.context.optimizer:
        return "O"
    op = _op(row)
    return _LETTERS.get(op.removesuffix("_")) or _LETTERS.get(op.strip("_"), ".")


def _shape(rows: list[Row]) -> tuple[int, ...]:
    """The largest single tensor that their costs name."""
    shapes = [row.operation.cost.params.get("T") for row in rows]
    plain = [shape for shape in shapes if type(shape) is tuple and all(type(size) is int for size in shape)]
    return max(plain, key=math.prod, default=())


def _first_dtype(row: Row) -> str:
    return (*row.operation.cost.dtypes, "")[0]


def fused_optimizer(row: Row) -> str | None:
    return _FUSED_OPTIMIZERS.get(row.operation.context.optimizer.lower())


def unfused_steps(calls: Calls) -> list[Row]:
    """A closure runs the model inside the step, and that is not the optimizer's work."""
    stepping = [row for row in calls.rows if fused_optimizer(row) and not row.operation.context.path]
    updates = [row for row in stepping if row.operation.context.direction == "fprop"]
    return [] if any(_op(row).startswith("_fused_") for row in updates) else updates


def clipping(calls: Calls) -> list[Row]:
    """Norms, the arithmetic of a coefficient, and scalings, shortly before an optimizer's step."""
    return [row for rows in calls.matching(r"(?<![nN])(N+|n{3,})[nzaxc]{0,16}x+(?=.{0,16}O)") for row in rows]


def rms_norms(calls: Calls) -> list[Row]:
    """pow, mean, add, rsqrt and mul written out, and PyTorch's own operator on a large input."""
    chains = [row for rows in calls.matching(r"pma?rxc?x?") for row in rows]
    return chains + calls.of("rms_norm", SMALL_ROW_NORM)


def layer_norms(calls: Calls) -> list[Row]:
    return calls.of("layer_norm", SMALL_ROW_NORM)


def group_norms(calls: Calls) -> list[Row]:
    return calls.of("group_norm", SMALL_GROUP_NORM)


def attention_scores(calls: Calls) -> list[Row]:
    """A softmax between two batched products, with any scaling, masks and casts around it."""
    return [row for rows in calls.matching(r"b[xkac]{0,12}s[kc]{0,4}b") for row in rows]


def gelu_blocks(calls: Calls) -> list[Row]:
    """In a large 16-bit linear, GELU, linear: the GELU and the biases' own kernels."""
    found = []
    for rows in calls.matching("lgl"):
        gelu = [row for row in rows if row.operation.family == "activation"]
        if gelu and _first_dtype(gelu[0]) in _HALVES and math.prod(_shape(gelu)) >= SMALL_DENSE:
            found += gelu + [row for row in rows if row.operation.operator == "bias"]
    return found


def cross_entropies(calls: Calls) -> list[Row]:
    """cross_entropy, or log_softmax and nll_loss, over many classes."""
    shaped = ((rows, _shape(rows)) for rows in calls.matching("C|Sc?L"))
    large = (
        rows for rows, shape in shaped if math.prod(shape) >= MANY_LOGITS and max(shape[1:], default=0) >= MANY_CLASSES
    )
    return [row for rows in large for row in rows]


def plain_float32_products(calls: Calls) -> list[Row]:
    products = (row for row in calls.rows if row.operation.family in MATRIX_FAMILIES and _first_dtype(row) == "float32")
    return [row for row in products if calls.roofline.tensor_cores(row) == "0" and _is_compute_bound(row, calls)]


def _is_compute_bound(row: Row, calls: Calls) -> bool:
    """True where it is not known."""
    limit = calls.roofline.limit(row.operation)
    return limit is None or limit.bound == "compute"


def unaligned_products(calls: Calls) -> list[Row]:
    """The 16-bit products of each call in which one is held back by a size that is no multiple of 8."""

    def is_unaligned(row: Row) -> bool:
        params = row.operation.cost.params
        operands = [params.get(name) for name in "AB"]
        sizes = [shape[-1] for shape in operands if type(shape) is tuple and shape]
        # Only a size that is contiguous in memory matters, and N, like K in backward, can be the batch.
        sizes += [params.get("M"), params.get("K") if row.operation.context.direction == "fprop" else None]
        return any(type(size) is int and size > 8 and size % 8 for size in sizes)

    products = [row for row in calls.rows if row.operation.family == "product" and _first_dtype(row) in _HALVES]
    origins = {row.operation.context.origin for row in products if is_unaligned(row) and _is_compute_bound(row, calls)}
    return [row for row in products if row.operation.context.origin in origins]


def layout_conversions(calls: Calls) -> list[Row]:
    return [row for row in calls.rows if has_mark(row.name, LAYOUT_MARKS[:2])]
