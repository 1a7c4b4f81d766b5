"""The roofline plot, as SVG to put into a page."""

import collections
import io
import math
from typing import Any, NamedTuple
from xml.etree import ElementTree

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from apex.pyprof._rows import Row
from apex.pyprof._show.roofline import Peaks, Roofline
from apex.pyprof._show.summary import Totals, op_name, totals_by
from apex.pyprof._show.tables import printable
from apex.pyprof._show.wording import milliseconds, params_text, percent

MOST_POINTS = 300
LEAST_SHARE = 0.01  # of the largest point's time. Scalar operations would stretch the axes by five decades
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a")
_OTHER, _INK = "#a0a6ad", "#444b53"
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "pyprof", "text.parse_math": False, "font.size": 9}


class _Point(NamedTuple):
    op: str
    direction: str
    params: str
    totals: Totals


def roofline_svg(rows: list[Row], roofline: Roofline) -> str:
    """A point is all runs of an operation with the same sizes. Empty if nothing has a cost."""

    def key(row: Row) -> tuple[str, str, str]:
        return op_name(row), row.operation.context.direction, params_text(row.operation.cost)

    costed = [row for row in rows if row.operation.cost.bytes and row.operation.duration]
    points = [_Point(*names, totals) for names, totals in totals_by(costed, roofline, key).items()]
    points = sorted(points, key=lambda point: -point.totals.time)[:MOST_POINTS]
    if not points:
        return ""
    points = [point for point in points if point.totals.time >= LEAST_SHARE * points[0].totals.time]
    times: collections.Counter[str] = collections.Counter()
    for point in points:
        times[point.op] += point.totals.time
    colours = {op: colour for (op, _), colour in zip(times.most_common(), _COLOURS)}
    roofs = {peaks for row in costed if row.bears_cost and (peaks := roofline.peaks(row))}
    with matplotlib.rc_context(matplotlib.rcParamsDefault), matplotlib.rc_context(_STYLE):
        figure = Figure((11, 4), layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        for number, point in enumerate(points):
            t = point.totals
            axes, x, y = (
                (left, t.flops / t.bytes, t.flops / t.time / 1000)
                if t.flops
                else (right, t.bytes / t.count, t.bytes / t.time)
            )
            size, colour = 4 + 16 * (t.time / points[0].totals.time) ** 0.5, colours.get(point.op, _OTHER)
            marker = "o" if point.direction == "fprop" else "s"
            axes.plot(x, y, marker, ms=size, color=colour, mec="white", mew=0.6, alpha=0.8, gid=f"point-{number}")
        _decorate(left, "Operations with FLOPs", "FLOPs per byte", "TFLOP/s")
        _decorate(right, "Operations that only move data", "bytes per kernel", "GB/s")
        _draw_roofs(left, right, roofs)
        for axes in (left, right):
            axes.set(xlim=_a_decade_or_more(*axes.get_xlim()), ylim=_a_decade_or_more(*axes.get_ylim()))
        _add_legend(figure, colours)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return _for_a_page(svg.getvalue(), points)


def _decorate(axes: Any, title: str, x: str, y: str) -> None:
    axes.set(xscale="log", yscale="log", title=title, xlabel=x, ylabel=y)
    axes.margins(0.1)
    axes.grid(color="#e6e9ec")
    axes.spines[["top", "right"]].set_visible(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def _a_decade_or_more(low: float, high: float) -> tuple[float, float]:
    """So that an axis has two labelled ticks."""
    first = math.ceil(math.log10(low))
    return (low, high) if 10.0 ** (first + 1) <= high else (10.0 ** (first - 1), max(high, 10.0**first))


def _draw_roofs(left: Any, right: Any, roofs: set[Peaks]) -> None:
    ridges = [roof.flops / roof.bytes for roof in roofs]
    ends = [*left.get_xlim(), *(ridge * factor for ridge in ridges for factor in (0.1, 4))]
    for roof, ridge in zip(roofs, ridges):
        xs = [min(ends), ridge, max(ends)]
        left.plot(xs, [min(roof.flops, x * roof.bytes) / 1000 for x in xs], color=_INK, lw=1, zorder=1)
        left.annotate(
            f"{roof.flops / 1000:g} TFLOP/s", (xs[-1], roof.flops / 1000), ha="right", va="bottom", color=_INK
        )
    for bandwidth in {roof.bytes for roof in roofs}:
        right.axhline(bandwidth, color=_INK, lw=1, zorder=1)
        right.set_ylim(top=max(right.get_ylim()[1], 1.5 * bandwidth))  # room for the label
        place = {"xycoords": right.get_yaxis_transform(), "va": "bottom", "color": _INK}
        right.annotate(f"{bandwidth:g} GB/s", (0.02, bandwidth), **place)


def _add_legend(figure: Figure, colours: dict[str, str]) -> None:
    entries = [(op, colour, "o") for op, colour in colours.items()]
    entries += [("other", _OTHER, "o"), ("forward", _INK, "o"), ("backward", _INK, "s")]
    handles = [Line2D([], [], ls="", marker=marker, color=colour) for _, colour, marker in entries]
    # ASCII, because Matplotlib measures text in its own font. The space keeps it from hiding a name such as _foreach.
    labels = [" " + printable(name)[:28].encode("ascii", "replace").decode() for name, _, _ in entries]
    figure.legend(handles, labels, loc="outside right center", frameon=False, handletextpad=0)


def _for_a_page(svg: bytes, points: list[_Point]) -> str:
    """Adds a tooltip to each point, and drops the namespaces, which HTML does without."""
    root = ElementTree.fromstring(svg)
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if (name := element.get("id", "")).startswith("point-"):
            op, direction, params, t = points[int(name.removeprefix("point-"))]
            share = f", {percent(t.least, t.rated)} of the roofline" if t.rated else ""
            text = f"{op} {direction} {params[:200]} {milliseconds(t.time)} in {t.count:,} kernels{share}"
            ElementTree.SubElement(element, "title").text = printable(text)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": "Roofline plot"}
    return ElementTree.tostring(root, encoding="unicode")
