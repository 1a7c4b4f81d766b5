"""How the cases of a run become a table in Markdown."""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.harness.catalog import UNFINISHED

Run = dict[str, Any]  # what a benchmark's file holds


class Column(NamedTuple):
    title: str
    template: str  # for `str.format`, on the figures at `path`
    path: tuple[str, ...] = ()
    contest: str | None = None  # each figure competes with its like in the row's other columns of this contest


class Table(NamedTuple):
    benchmark: str
    title: str  # of the cases' column
    columns: Sequence[Column]
    cases: str = "(.*)"  # matches the names of its cases, with a row's label as the last group that takes part
    rows_compete: bool = False  # a figure competes with those above and below it instead


def rivals(template: str, titles: dict[str, str], within: tuple[str, ...] = ()) -> list[Column]:
    """A column for each implementation. The least of each figure is in bold."""
    return [Column(title, template, (*within, key), " ".join(within)) for key, title in titles.items()]


class _Figure(NamedTuple):
    text: str
    value: float
    contest: tuple[Any, ...] | None


def markdown(table: Table, run: Run) -> str:
    """A column without a cell is left out."""
    matches = {name: match for name in run["cases"] if (match := re.fullmatch(table.cases, name))}
    cells = {
        (name, i): _cell(table, i, name, run["cases"][name]) for name in matches for i in range(len(table.columns))
    }
    if not (filled := sorted({i for (_, i), parts in cells.items() if parts})):
        return f"This run has no figures for it.\n\n{provenance(run)}"
    best = _best([part for parts in cells.values() for part in parts if isinstance(part, _Figure)])
    lines = [_line([table.title, *(table.columns[i].title for i in filled)]), "|---|" + "--:|" * len(filled)]
    for name, match in matches.items():
        if any(cells[name, i] for i in filled):
            label = re.sub(r"(?<=\d) (?=\d)", "×", match[match.lastindex])
            lines.append(_line([label, *("".join(_shown(part, best) for part in cells[name, i]) for i in filled)]))
    return "\n".join([*lines, "", provenance(run)])


def provenance(run: Run) -> str:
    machine = run["machine"]
    names = {"python": "Python", "torch": "PyTorch", "cuda": "CUDA", "triton": "Triton"}
    versions = {title: machine[key] for key, title in names.items() if machine.get(key)} | machine["peers"]
    hardware = [f"{machine['cores']} cores of {machine['cpu']}"]
    if "card" in machine:
        hardware.insert(
            0, machine["card"] + (f" (copies {machine['copy_TB_s']} TB/s)" if "copy_TB_s" in machine else "")
        )
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    warning = " The run was cut short." * (run["outcome"] == UNFINISHED)
    return f"<sub>Measured on {run['date']}: {', '.join(hardware)}; {software}; `{run['command']}`.{warning}</sub>"


def _cell(table: Table, index: int, name: str, figures: Any) -> list[str | _Figure]:
    """Empty where a figure is missing. Where an implementation did not run, the words that stand for its figures."""
    column = table.columns[index]
    for key in column.path:
        figures = figures.get(key, {}) if isinstance(figures, dict) else figures
    if isinstance(figures, str):
        return [figures]
    parts: list[str | _Figure] = []
    for text, key, form, _ in string.Formatter().parse(column.template):
        parts.append(text)
        if key is None:
            continue
        if figures.get(key) is None:
            return []
        shown = format(figures[key], form)
        contest = None if column.contest is None else (column.contest, key, index if table.rows_compete else name)
        parts.append(_Figure(shown, figures[key], contest))
    return parts


def _best(figures: Sequence[_Figure]) -> dict[Any, str]:
    """What the least figure of each contest looks like, so that figures which look alike share the place."""
    contests: dict[Any, list[_Figure]] = {}
    for figure in figures:
        if figure.contest:
            contests.setdefault(figure.contest, []).append(figure)
    return {key: min(found, key=lambda f: f.value).text for key, found in contests.items() if len(found) > 1}


def _shown(part: str | _Figure, best: dict[Any, str]) -> str:
    if isinstance(part, str):
        return part
    return f"**{part.text}**" if best.get(part.contest) == part.text else part.text


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
