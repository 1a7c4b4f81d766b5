"""How long an operation had to take, given the card's peaks, and whether it used Tensor Cores."""

from typing import NamedTuple

from apex.pyprof._calls import itemsize
from apex.pyprof._costs.registry import MATRIX_FAMILIES
from apex.pyprof._kernel_names import LAYOUT_MARKS, PRODUCT_MARKS, has_mark, names_exact_float32, names_tensor_cores
from apex.pyprof._rows import CPU, Operation, Row
from apex.pyprof._show.cards import CARDS, Card, card_named

# In nanoseconds. No kernel ends much sooner than the first, so one with less work that took under the second was
# bound by being launched at all.
LEAST_WORK, SHORT_KERNEL = 2000, 10000


class Peaks(NamedTuple):
    """Per nanosecond."""

    flops: float
    bytes: float


class Limit(NamedTuple):
    """The least nanoseconds that an operation could take, and what bounds it: compute, memory or launch."""

    time: float
    bound: str


class Roofline:
    """The limits of these rows. A `card` overrides the trace's, and `tflops` and `gbs` override the card's."""

    def __init__(
        self, rows: list[Row], card: str | None = None, tflops: float | None = None, gbs: float | None = None
    ) -> None:
        self._card, self._tflops, self._gbs = CARDS[card] if card else None, tflops, gbs
        self._limits: dict[Operation, Limit | None] = {r.operation: self._limit(r) for r in rows if r.bears_cost}

    def card(self, row: Row) -> Card | None:
        return self._card or card_named(row.card)

    def tensor_cores(self, row: Row) -> str:
        """The TC column."""
        operation = row.operation
        is_matrix = operation.family in MATRIX_FAMILIES
        if operation.family and (not is_matrix or has_mark(row.name, LAYOUT_MARKS)):
            return "-"
        if row.device != CPU and (names_tensor_cores(row.name) or (is_matrix and self._needs_tensor_cores(row))):
            return "1"
        if not is_matrix:
            return "na"
        return "0" if row.bears_cost or has_mark(row.name, PRODUCT_MARKS) else "-"

    def peaks(self, row: Row) -> Peaks | None:
        """A float32 product is held to the TF32 rate only if it used it: the choice changes results."""
        tflops, gbs = self._tflops, self._gbs
        if card := self.card(row):
            column = _column_of(row.operation)
            if row.operation.family in MATRIX_FAMILIES and (column != 1 or self._uses_tf32(row)):
                tflops = tflops or card.tensor[column]
            tflops, gbs = tflops or card.plain[min(column, 1)], gbs or card.bandwidth
        return Peaks(tflops * 1000, gbs) if tflops and gbs else None

    def limit(self, operation: Operation) -> Limit | None:
        """None without peaks or a cost, and for a collective, which waits for other ranks and links."""
        return self._limits.get(operation)

    def least_time(self, row: Row) -> float | None:
        """The operation's, shared among its kernels by their durations."""
        limit = self.limit(row.operation)
        return None if limit is None else limit.time * row.duration / row.operation.duration

    def _limit(self, row: Row) -> Limit | None:
        operation, peaks = row.operation, self.peaks(row)
        if peaks is None or not operation.has_cost or not operation.duration or operation.family == "collective":
            return None
        if "" in operation.cost.dtypes:  # so neither its bytes nor its peak are known
            return None
        computing, moving = row.flops / peaks.flops, row.bytes / peaks.bytes
        if row.device != CPU and max(computing, moving) < LEAST_WORK and operation.duration < SHORT_KERNEL:
            return Limit(max(computing, moving), "launch")
        return Limit(computing, "compute") if computing > moving else Limit(moving, "memory")

    def _uses_tf32(self, row: Row) -> bool:
        return self.tensor_cores(row) == "1" and (not names_exact_float32(row.name) or self._needs_tensor_cores(row))

    def _needs_tensor_cores(self, row: Row) -> bool:
        """No other cores multiply fp8, or reach this rate."""
        card, column = self.card(row), _column_of(row.operation)
        if row.bears_cost and any(dtype.startswith("float8") for dtype in row.operation.cost.dtypes[:1]):
            return True
        if card is None or has_mark(row.name, ("winograd", "fft")):  # which save FLOPs instead
            return False
        return row.flops > card.plain[min(column, 2)] * 1000 * row.operation.duration > 0


def _column_of(operation: Operation) -> int:
    """Of the card's rates."""
    dtype = (*operation.cost.dtypes, "float32")[0]
    return 0 if dtype in ("float64", "complex128") else {2: 2, 1: 3}.get(itemsize(dtype), 1)
