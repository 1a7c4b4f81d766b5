"""Decodes JSON with the flaws that PyTorch's exporter writes, since it pastes values into text."""

import json
import re
from typing import Any, NamedTuple

_MOST_MENDS = 8  # each decodes the value again
_NAMED_EVENT = re.compile(r'\{\s*"ph": "X",\s*"cat": "\w+",\s*"name": ("(.*?)")(?=,\s*"pid": )')
_BARE_VALUE = re.compile(r"[^,\]}\n]*")
_LONE_BACKSLASH = re.compile(r'\\(?!")')
_UNFINISHED = re.compile(r"[\w.+\\/-]{0,15}")  # the start of a number, word or escape
_decode = json.JSONDecoder(strict=False).raw_decode


class Flaw(NamedTuple):
    """Where decoding first failed. If `is_cut`, more text may complete the value."""

    position: int
    message: str
    is_cut: bool


def decode(text: str) -> tuple[Any, int | None, Flaw | None]:
    """The value at the start of `text`, its length or None if it is past mending, and any flaw."""
    mended, first = text, None
    for _ in range(_MOST_MENDS):
        try:
            value, length = _decode(mended)
            return value, length - len(mended) + len(text), first
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or bool(_UNFINISHED.fullmatch(mended, error.pos))
            first = (first or Flaw(error.pos, error.msg, False))._replace(is_cut=is_cut)
            if is_cut or (better := _mend(mended, error.pos, error.msg)) == mended:
                break
            mended = better
        except ValueError:
            return None, None, Flaw(0, "a number is too long", False)
    return None, None, first


def _mend(text: str, at: int, message: str) -> str:
    if (name := _NAMED_EVENT.match(text)) and name.start(1) < at < name.end(1):  # quotes in a range's name
        return text[: name.start(1)] + json.dumps(name[2]) + text[name.end(1) :]
    if message == "Expecting value":  # inf, -nan, N/A, or nothing
        return text[:at] + _BARE_VALUE.sub("null", text[at:], count=1)
    if message.startswith("Invalid \\"):  # a Windows path
        return _LONE_BACKSLASH.sub("/", text)
    if message.startswith(("Expecting property", "Illegal trailing")) and text[at] in ",}":  # a comma too many
        comma = text.rfind(",", 0, at + 1)
        return f"{text[:comma]} {text[comma + 1 :]}"
    return text
