"""Print a row for each kernel of a trace or a .dict file, or totals, advice and a report."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from apex.pyprof._command import rows_or_exit
from apex.pyprof._output import check_writable, note, print_lines, standard_output, written_whole
from apex.pyprof._rows import CPU, Row
from apex.pyprof._show import tables
from apex.pyprof._show.advice import advice_lines
from apex.pyprof._show.cards import CARDS
from apex.pyprof._show.columns import COLUMNS, DEFAULT_COLUMNS, ROOFLINE_COLUMNS, kernel_table
from apex.pyprof._show.roofline import Roofline
from apex.pyprof._show.summary import GROUPINGS, overview, summary_table


def _columns(text: str) -> list[str]:
    given = [name.strip() for name in text.split(",")]
    names = [part for name in given for part in (ROOFLINE_COLUMNS if name == "roofline" else [name])]
    if unknown := [name for name in names if name not in COLUMNS]:
        raise argparse.ArgumentTypeError(f"there is no column {unknown[0]!r}. Choose from {', '.join(COLUMNS)}")
    return names


def _rate(text: str) -> float:
    if not 1e-6 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a positive number")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m apex.pyprof.prof", description=__doc__)
    add, layout = parser.add_argument, parser.add_mutually_exclusive_group()
    add("file", nargs="?", metavar="FILE", help="gzipped or not; standard input by default")
    add("-c", dest="columns", type=_columns, metavar="COLS", help=f"from {','.join(COLUMNS)}; roofline is the last 5")
    layout.add_argument("--csv", action="store_true", help="commas, and every field in quotes")
    layout.add_argument("-w", dest="width", type=int, help="align the columns, and cut them to this width")
    totals = "totals, by op unless another is named, and ranked by time above the roofline"
    add("--summary", nargs="?", const="op", metavar="|".join(GROUPINGS), help=totals)
    add("--advise", action="store_true", help="changes to try, with the time at stake")
    add("--html", metavar="FILE", help="write a self-contained report")
    add("--card", choices=list(CARDS), metavar="NAME", help=f"take the peaks of one of: {', '.join(CARDS)}")
    add("--peak-tflops", type=_rate, metavar="RATE", help="the peak in TFLOP/s, for every dtype")
    add("--peak-gbs", type=_rate, metavar="RATE", help="the peak bandwidth in GB/s")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """The command, with these arguments or else the process's. Bad input raises SystemExit."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.summary not in (None, *GROUPINGS):
        if options.file is not None or not (options.summary == "-" or os.path.exists(options.summary)):
            parser.error(f"--summary takes {', '.join(GROUPINGS)} or nothing, and {options.summary!r} is none of these")
        options.file, options.summary = options.summary, "op"  # a bare --summary before FILE
    if options.columns and options.summary:
        parser.error("-c chooses columns of the table of kernels, which --summary replaces")
    if options.csv and options.advise:
        parser.error("--advise is prose, so it cannot go with --csv")
    if options.file is None and sys.stdin.isatty():
        parser.error("name a FILE, or pipe one in")
    try:
        _run(options)
    except (OSError, tables.TooNarrow) as error:
        sys.exit(f"error: {error}")


def _run(options: argparse.Namespace) -> None:
    report = None if options.html is None else _check_report(options.html, options.file)
    rows = rows_or_exit(options.file)
    roofline = Roofline(rows, options.card, options.peak_tflops, options.peak_gbs)
    columns = options.columns or (None if options.summary or options.advise or report else DEFAULT_COLUMNS)
    if options.summary or report or {"bound", "eff"}.intersection(columns or ()):
        _note_missing_peaks(rows, roofline)
    if report:
        from apex.pyprof._show.report import render

        page = render(rows, roofline, Path(options.file or "standard input").name)
        with written_whole(report) as stream:
            stream.write(page.encode(errors="replace"))
        note(f"wrote {options.html}.")
    if columns:
        table = kernel_table(rows, roofline, columns, is_narrow=options.width is not None)
        if options.csv:
            _print_csv(table)
        else:
            print_lines(tables.spaced(table) if options.width is None else tables.fitted(table, options.width))
    if options.summary:
        table = summary_table(rows, roofline, options.summary)
        if options.csv:
            _print_csv(table)
        else:
            lines = tables.aligned(table) if options.width is None else tables.fitted(table, options.width)
            print_lines([*lines, "", *overview(rows)])
    if options.advise:
        print_lines([""] * bool(columns or options.summary) + advice_lines(rows, roofline))


def _print_csv(table: tables.Table) -> None:
    with standard_output() as stream:
        tables.write_csv(table, stream)


def _check_report(path: str, source: str | None) -> Path:
    target = check_writable(path)
    if source is not None and os.path.realpath(source) == str(target):
        sys.exit(f"error: the report would overwrite its input {source!r}.")
    try:
        import jinja2  # noqa: F401
        import matplotlib  # noqa: F401
    except ImportError as error:
        sys.exit(
            f"error: --html needs {error.name}. Run `pip install jinja2 matplotlib`, which are the extra `report`."
        )
    return target


def _note_missing_peaks(rows: list[Row], roofline: Roofline) -> None:
    if row := next((row for row in rows if roofline.peaks(row) is None), None):
        device = "a CPU" if row.device == CPU else repr(row.card) if row.card else "a GPU that the file does not name"
        note(f"there is no roofline for {device}. Give --card, or --peak-tflops and --peak-gbs.")
