"""The report: one page that loads nothing."""

import base64
import hashlib
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2

from apex.pyprof._rows import Row
from apex.pyprof._show.advice import hints, shortcut
from apex.pyprof._show.plot import roofline_svg
from apex.pyprof._show.roofline import Roofline
from apex.pyprof._show.summary import Totals, op_name, overview, totals_by
from apex.pyprof._show.wording import joined, milliseconds, params_text, percent, ratio

# What a browser still shows at once. The rest is added up, not dropped.
MOST_TABLE_ROWS, MOST_TREE_NODES, MOST_TREE_DEPTH = 3000, 20000, 32


@dataclass
class Layer:
    """A node of the tree of layers."""

    totals: Totals = field(default_factory=Totals)
    children: dict[str, "Layer"] = field(default_factory=dict)

    def by_time(self) -> list[tuple[str, "Layer"]]:
        return sorted(self.children.items(), key=lambda item: -item[1].totals.time)


def _layer_tree(rows: list[Row], roofline: Roofline) -> Layer:
    """Its leaves are operations."""
    root, count = Layer(), 0
    for row in rows:
        context = row.operation.context
        place = context.layer or (f"{context.optimizer}.step" if context.optimizer else "(no layer)",)
        node = root
        for name in (*place[:MOST_TREE_DEPTH], f"{op_name(row)}()"):
            if name not in node.children:
                name, count = name if count < MOST_TREE_NODES else "(others)", count + 1
            node = node.children.get(name) or node.children.setdefault(name, Layer())
            node.totals.add(row, roofline)
            if name == "(others)":
                break
    return root


def render(rows: list[Row], roofline: Roofline, title: str) -> str:
    def key(row: Row) -> tuple[str, ...]:
        context, limit = row.operation.context, roofline.limit(row.operation)
        names = (joined(context.layer, ":"), op_name(row), context.direction, row.short_name)
        return *names, params_text(row.operation.cost), roofline.tensor_cores(row), limit.bound if limit else "-"

    groups = list(totals_by(rows, roofline, key).items())
    template, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("report.html", "report.js"))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.globals |= {"milliseconds": milliseconds, "percent": percent}
    environment.globals |= {"giga": lambda count: ratio(count, 1e9), "mega": lambda count: ratio(count, 1e6)}
    advice = hints(rows, roofline)
    return environment.from_string(template).render(
        title=title,
        overview=overview(rows),
        time=sum(row.duration for row in rows),
        hints=advice,
        shortcut=shortcut(advice),
        plot=roofline_svg(rows, roofline),
        has_roof=any(map(roofline.peaks, rows)),
        tree=_layer_tree(rows, roofline),
        groups=groups[:MOST_TABLE_ROWS],
        rest=[totals.time for _, totals in groups[MOST_TABLE_ROWS:]],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
