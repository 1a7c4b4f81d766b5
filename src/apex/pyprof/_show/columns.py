"""The columns of the table of kernels."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from apex.pyprof._rows import Context, Row
from apex.pyprof._show.roofline import Roofline
from apex.pyprof._show.tables import Table
from apex.pyprof._show.wording import joined, params_text, percent, ratio


class Line(NamedTuple):
    """What a column computes its cell from."""

    number: int
    row: Row
    context: Context
    roofline: Roofline
    is_narrow: bool


class Column(NamedTuple):
    """`width` holds under -w, where 0 is a share of what the others leave."""

    header: str
    width: int
    value: Callable[[Line], Any]


def _trace(line: Line) -> str:
    trace = line.context.trace
    return re.split(r"[/\\]", trace[-1])[-1] if trace and line.is_narrow else joined(trace)


def _bound(line: Line) -> str:
    limit = line.roofline.limit(line.row.operation)
    return limit.bound if limit and line.row.bears_cost else "-"


def _efficiency(line: Line) -> str:
    return percent(line.roofline.least_time(line.row), line.row.duration) if line.row.bears_cost else "-"


COLUMNS = {
    "idx": Column("Idx", 7, lambda line: line.number),
    "seq": Column("SeqId", 7, lambda line: joined(line.context.seq)),
    "altseq": Column("AltSeqId", 7, lambda line: joined(line.context.alt_seq)),
    "tid": Column("TId", 12, lambda line: line.row.tid),
    "layer": Column("Layer", 10, lambda line: joined(line.context.layer, ":")),
    "path": Column("Path", 30, lambda line: joined(line.context.path, ".")),
    "trace": Column("Trace", 25, _trace),
    "dir": Column("Direction", 5, lambda line: line.context.direction),
    "sub": Column("Sub", 3, lambda line: line.row.sub),
    "mod": Column("Module", 15, lambda line: line.row.operation.mod),
    "op": Column("Op", 15, lambda line: line.row.operation.op),
    "kernel": Column("Kernel", 0, lambda line: line.row.short_name.replace(" ", "_")),
    "params": Column("Params", 0, lambda line: params_text(line.row.operation.cost)),
    "sil": Column("Sil(ns)", 10, lambda line: line.row.duration),
    "tc": Column("TC", 2, lambda line: line.roofline.tensor_cores(line.row)),
    "device": Column("Device", 3, lambda line: line.row.device),
    "stream": Column("Stream", 3, lambda line: line.row.stream),
    "grid": Column("Grid", 12, lambda line: joined(line.row.grid)),
    "block": Column("Block", 12, lambda line: joined(line.row.block)),
    "flops": Column("FLOPs", 12, lambda line: line.row.flops),
    "bytes": Column("Bytes", 12, lambda line: line.row.bytes),
    "tflops": Column("TFLOP/s", 8, lambda line: ratio(line.row.flops, 1000 * line.row.operation.duration)),
    "gbs": Column("GB/s", 8, lambda line: ratio(line.row.bytes, line.row.operation.duration)),
    "intensity": Column("Intensity", 9, lambda line: ratio(line.row.flops, line.row.bytes)),
    "bound": Column("Bound", 7, _bound),
    "eff": Column("Efficiency", 10, _efficiency),
}
DEFAULT_COLUMNS = ["idx", "dir", "sub", "mod", "op", "kernel", "params", "sil"]
ROOFLINE_COLUMNS = ["tflops", "gbs", "intensity", "bound", "eff"]


def kernel_table(rows: list[Row], roofline: Roofline, names: list[str], is_narrow: bool) -> Table:
    columns = [COLUMNS[name] for name in names]

    def cells() -> Iterator[list[str]]:
        for number, row in enumerate(rows, 1):
            line = Line(number, row, row.operation.context, roofline, is_narrow)
            yield [str(column.value(line)) for column in columns]

    return Table([column.header for column in columns], [column.width for column in columns], cells())
