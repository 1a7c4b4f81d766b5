"""The layouts of a table. Whatever a name holds, it stays one field of plain text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

_LEAST_SHARED_WIDTH = 4
_NUMBER = re.compile(r"-?\d[\d.]*(e[+-]\d+)?%?|-")
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


class Table(NamedTuple):
    """A width of 0 is a share of what the others leave."""

    headers: Sequence[str]
    widths: Sequence[int]
    rows: Iterable[Sequence[str]]

    def lines(self) -> Iterator[Sequence[str]]:
        return itertools.chain([self.headers], self.rows)


class TooNarrow(ValueError):
    """The columns do not fit the width."""


def printable(text: str, filler: str = "_") -> str:
    """Without line breaks, or the control characters that steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else filler for c in text)


def _word(text: str) -> str:
    return printable(text).replace(" ", "_") or "-"


def spaced(table: Table) -> Iterator[str]:
    return (" ".join(map(_word, line)) for line in table.lines())


def write_csv(table: Table, stream: IO[str]) -> None:
    csv.writer(stream, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(map(_cell, line) for line in table.lines())


def _cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, even in quotes, unless an apostrophe comes first."""
    guard = "'" if _FORMULA_START.match(text) and not _NUMBER.fullmatch(text) else ""
    return guard + printable(text, " ")


def aligned(table: Table) -> list[str]:
    """Cuts nothing. Only the last column holds names, so only the others are padded."""
    lines = [list(map(_word, line)) for line in table.lines()]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return ["  ".join([*map(str.rjust, line[:-1], widths), line[-1]]) for line in lines]


def fitted(table: Table, width: int) -> Iterator[str]:
    """Lines of at most `width` characters. Raises `TooNarrow` before the first."""
    shares = table.widths.count(0)
    fixed = sum(table.widths) + len(table.widths) - 1
    if width < (least := fixed + shares * _LEAST_SHARED_WIDTH):
        raise TooNarrow(f"these columns need a width of at least {least}, not {width}. Raise -w, or choose with -c.")
    widths = [own or min((width - fixed) // shares, 4096) for own in table.widths]
    return (" ".join(map(_fit, line, widths)).rstrip() for line in table.lines())


def _fit(text: str, width: int) -> str:
    """A number is rounded or shown as #, because its first digits would read as another number."""
    if len(text) > width and text.isascii() and text.isdecimal() and len(text) < 100:
        text = f"{int(text):.{width - 6}e}" if width > 6 else "#" * width
    return _word(text)[:width].ljust(width)
