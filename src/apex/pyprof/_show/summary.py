"""Totals over groups of rows."""

import collections
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from apex.pyprof._rows import CPU, UNKNOWN_DIRECTION, Operation, Row
from apex.pyprof._show.roofline import Roofline
from apex.pyprof._show.tables import Table, printable
from apex.pyprof._show.wording import joined, milliseconds, percent

Key = TypeVar("Key", bound=Hashable)
_PYTORCH = ("torch", "Tensor", "torch.nn.functional", "na")


@dataclass(slots=True)
class Totals:
    """Times are in nanoseconds.

    `uncosted` is that of the rows without a cost, `rated` that of those with a roofline, and `least` that roofline.
    """

    count: int = 0
    time: int = 0
    forward: int = 0
    backward: int = 0
    idle: int = 0
    flops: int = 0
    bytes: int = 0
    uncosted_count: int = 0
    uncosted: int = 0
    rated: int = 0
    least: float = 0.0

    def add(self, row: Row, roofline: Roofline) -> None:
        self.count += 1
        self.time += row.duration
        self.forward += row.duration if row.operation.context.direction == "fprop" else 0
        self.backward += row.duration if row.operation.context.direction == "bprop" else 0
        self.idle += row.idle
        self.flops += row.flops
        self.bytes += row.bytes
        if not row.operation.has_cost:
            self.uncosted_count += 1
            self.uncosted += row.duration
        if (least := roofline.least_time(row)) is not None:
            self.rated += row.duration
            self.least += least

    @property
    def above(self) -> int:
        """Nothing is known to excuse a row without a roofline, so all of its time counts."""
        return self.time - min(round(self.least), self.rated)

    @property
    def efficiency(self) -> str:
        return percent(self.least, self.rated)

    def costs(self, show_flops: Callable[[int], str] = str, show_bytes: Callable[[int], str] = str) -> list[str]:
        """FLOPs and bytes. Only a known 0 is shown as 0."""
        flops = show_flops(self.flops) if self.flops or self.uncosted_count == 0 else "unknown"
        return [flops, show_bytes(self.bytes) if self.bytes or self.uncosted_count == self.flops == 0 else "unknown"]


def op_name(row: Row) -> str:
    operation = row.operation
    return operation.op if operation.mod in (*_PYTORCH, operation.op) else f"{operation.mod}.{operation.op}"


GROUPINGS: dict[str, Callable[[Row], str]] = {
    "op": op_name,
    "layer": lambda row: joined(row.operation.context.layer, ":"),
    "kernel": lambda row: row.short_name,
}


def totals_by(rows: list[Row], roofline: Roofline, key: Callable[[Row], Key]) -> dict[Key, Totals]:
    """Ranked by time above the roofline."""
    groups: dict[Key, Totals] = collections.defaultdict(Totals)
    for row in rows:
        groups[key(row)].add(row, roofline)
    return dict(sorted(groups.items(), key=lambda item: -item[1].above))


def summary_table(rows: list[Row], roofline: Roofline, grouping: str) -> Table:
    whole = sum(row.duration for row in rows)
    headers = {"Above(ns)": 10, "Sil(ns)": 10, "Share": 6, "Fprop(ns)": 9, "Bprop(ns)": 9, "Idle(ns)": 9}
    headers |= {"Count": 7, "FLOPs": 9, "Bytes": 9, "Efficiency": 10, "Unknown": 7, grouping.title(): 0}
    lines = []
    for name, t in totals_by(rows, roofline, GROUPINGS[grouping]).items():
        times = (t.above, t.time, percent(t.time, whole), t.forward, t.backward, t.idle)
        lines.append(list(map(str, (*times, t.count, *t.costs(), t.efficiency, percent(t.uncosted, t.time), name))))
    return Table(list(headers), list(headers.values()), lines)


def overview(rows: list[Row]) -> list[str]:
    if not rows:
        return ["Total: no kernels."]
    time, on_cpu = sum(row.duration for row in rows), rows[0].device == CPU
    forward, backward = (
        sum(r.duration for r in rows if r.operation.context.direction == d) for d in ("fprop", "bprop")
    )
    cards = printable(", ".join(sorted({row.card for row in rows if row.card})))
    place = "operators on the CPU" if on_cpu else f"kernels on {cards}" if cards else "kernels"
    lines = [
        f"Total: {milliseconds(time)} in {len(rows):,} {place}. "
        f"Forward and updates {percent(forward, time)}, backward {percent(backward, time)}."
    ]
    idle, copies = sum(row.idle for row in rows), sum(row.copies for row in rows)
    if not on_cpu and (cards or idle or copies):  # NVIDIA Apex's files have no start times
        share = percent(idle, time + idle + copies)
        lines.append(f"GPU idle: {milliseconds(idle)} ({share}). Copies and fills: {milliseconds(copies)}.")
    return lines + _unknowns(rows, time, on_cpu)


def _unknowns(rows: list[Row], time: int, on_cpu: bool) -> list[str]:
    sentences: dict[str, Callable[[Operation], bool]] = {
        "The cost is unknown for {}. FLOPs and bytes leave them out.": lambda operation: not operation.has_cost,
        "No operator is known for {}. A CUDA graph's have none, and count as forward: profile the step without the "
        "graph.": lambda operation: operation.op == "na" and not on_cpu,
        "The direction is unknown for {}: the trace has no launch for them, or none on a thread that runs the "
        "model.": lambda operation: operation.context.direction == UNKNOWN_DIRECTION,
    }
    lines = []
    for sentence, holds in sentences.items():
        if found := [row.duration for row in rows if holds(row.operation)]:
            count = f"{len(found):,} {'operator' if on_cpu else 'kernel'}{'s' * (len(found) > 1)}"
            lines.append(
                sentence.format(f"{count} ({milliseconds(sum(found))}, {percent(sum(found), time)} of the time)")
            )
    return lines
