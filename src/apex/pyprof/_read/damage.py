"""Counts what was wrong in a trace that could be read nonetheless."""

import collections

MENDED = "mended {} in the trace's JSON, and ignored any value that could not be read"
LOST = "left out {} of the trace"
_NOUNS = {MENDED: "place", LOST: "damaged event"}


class Damage:
    """`causes` has the first of each outcome."""

    def __init__(self) -> None:
        self.causes: dict[str, str] = {}
        self._counts: dict[str, int] = collections.Counter()

    def add(self, outcome: str, cause: str) -> None:
        self.causes.setdefault(outcome, cause)
        self._counts[outcome] += 1

    def notes(self) -> list[str]:
        return [
            outcome.format(f"{count:,} {_NOUNS[outcome]}{'s' * (count > 1)}")
            + f"{'. The first' * (count > 1)}: {self.causes[outcome]}."
            for outcome, count in self._counts.items()
        ]
