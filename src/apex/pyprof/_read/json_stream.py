"""Reads a Chrome trace one event at a time. Parsed whole, it would take ten times its size in memory."""

import re
from collections.abc import Iterator
from typing import Any

from apex.pyprof._read.damage import LOST, MENDED, Damage
from apex.pyprof._read.files import MOST_ITEM_CHARACTERS, BadInput, Text
from apex.pyprof._read.mending import decode

_SPACE = re.compile(r"\s*")
_LOOK_AHEAD = 2**12  # enough for nearly every event. A decoding error costs time for all the text that it was given
# Where reading resumes after a value that is past mending: the next member, or the end of what holds it.
_AFTER_EVENT = re.compile(
    r'(?=\{\s*"ph"\s*:)|,\s*\{\s*"(?:ph|cat|name|pid|tid|ts|dur|id|args)"\s*:|(?<=\})\s*\]\s*(?:\}|,\s*"|\Z)'
)
_AFTER_METADATA = re.compile(r',\s*"(?:traceEvents|deviceProperties)"\s*:|\}\s*\Z')


def events_of(text: Text, metadata: dict[str, Any], damage: Damage) -> Iterator[Any]:
    """Yields the events that can be read, and puts the file's other keys into `metadata`."""
    scanner = _Scanner(text, damage)
    if scanner.peek() == "[":
        yield from scanner.events()
    else:
        has_events = False
        for _ in scanner.members("{}", _AFTER_METADATA):
            key = str(scanner.value(_AFTER_METADATA))
            scanner.take(":")
            if key == "traceEvents" and scanner.peek() == "[":
                has_events = True
                yield from scanner.events()
            else:
                metadata[key] = scanner.value(_AFTER_METADATA)
        if not has_events:
            raise BadInput("it is JSON, but not a torch.profiler trace: it has no list of traceEvents")
    if scanner.peek():
        raise BadInput(scanner.invalid("more text follows the trace"))


class _Scanner:
    def __init__(self, text: Text, damage: Damage) -> None:
        self._text, self._damage, self._buffer, self._at, self._has_ended = text, damage, text.head, 0, False
        self._line, self._line_at = 1, 0

    def peek(self) -> str:
        """The next character after any white space, or "" at the end."""
        if self._at < len(self._buffer) and not (found := self._buffer[self._at]).isspace():
            return found
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._has_ended or self._at < len(self._buffer):
                return self._buffer[self._at : self._at + 1]
            self._extend()

    def take(self, choices: str) -> str:
        found = self.peek()
        if not found:
            raise _truncated()
        if found not in choices:
            raise BadInput(self.invalid(f"expected {' or '.join(map(repr, choices))}"))
        self._at += 1
        return found

    def members(self, brackets: str, after: re.Pattern[str]) -> Iterator[None]:
        """Yields before each member, for the caller to read it."""
        self.take(brackets[0])
        closing, has_comma = brackets[1], False
        while self.peek() != closing:
            self._text.count_item()
            yield
            if (found := self.peek()) not in (",", "{", closing, ""):  # a stray quote or bracket ended the member early
                self._skip(after, self.invalid(f"expected ',' or {closing!r}"))
                found = self.peek()
            if has_comma := found == ",":
                self._at += 1
            elif found == "{":
                self._damage.add(MENDED, self.invalid("a comma is missing"))
            elif not found:
                raise _truncated()
        if has_comma:
            self._damage.add(MENDED, self.invalid("a comma ends the list"))
        self._at += 1

    def events(self) -> Iterator[Any]:
        return (event for _ in self.members("[]", _AFTER_EVENT) if (event := self.value(_AFTER_EVENT)) is not None)

    def value(self, after: re.Pattern[str]) -> Any:
        """None if it is past mending. Reading then resumes where `after` matches."""
        self.peek()
        window = self._window(_LOOK_AHEAD)
        while True:
            try:
                found, length, flaw = decode(window)
            except RecursionError:
                raise BadInput("its JSON is nested too deeply") from None
            if flaw is not None and not flaw.is_cut:
                cause = self.invalid(flaw.message, window.count("\n", 0, flaw.position))
                if length is None:
                    return self._skip(after, cause)
                self._damage.add(MENDED, cause)
            if length is not None:
                self._at += length
                return found
            if not (window := self._wider(window)):
                raise _truncated()

    def _skip(self, after: re.Pattern[str], cause: str) -> None:
        window = self._window(_LOOK_AHEAD)
        while window:
            if (end := after.search(window, 1)) and (end.end() < len(window) or self._is_last(window)):
                self._damage.add(LOST, cause)
                self._at += end.start()
                return
            window = self._wider(window)
        raise BadInput(cause)

    def _window(self, size: int) -> str:
        while not self._has_ended and len(self._buffer) - self._at <= size:
            self._extend()
        return self._buffer[self._at : self._at + size]

    def _is_last(self, window: str) -> bool:
        return self._at + len(window) == len(self._buffer)

    def _wider(self, window: str) -> str:
        """Empty if there is no more text."""
        if self._is_last(window):
            return ""
        if len(window) >= MOST_ITEM_CHARACTERS:
            raise BadInput(f"one of its values is longer than the limit of {MOST_ITEM_CHARACTERS >> 20} MiB")
        return self._window(min(4 * len(window), MOST_ITEM_CHARACTERS))

    def invalid(self, cause: str, lines_ahead: int = 0) -> str:
        self._count_lines()
        return f"line {self._line + lines_ahead} is not valid JSON ({cause})"

    def _count_lines(self) -> None:
        self._line, self._line_at = self._line + self._buffer.count("\n", self._line_at, self._at), self._at

    def _extend(self) -> None:
        more = self._text.read()
        self._count_lines()
        self._buffer, self._at, self._line_at, self._has_ended = self._buffer[self._at :] + more, 0, 0, not more


def _truncated() -> BadInput:
    return BadInput("it is truncated: the JSON ends early")
