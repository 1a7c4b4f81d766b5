"""Reads Python literals through `json`. `ast.literal_eval` takes over 200 bytes of memory for each character."""

import functools
import itertools
import json
import re
from typing import Any

MOST_DEPTH = 200
LITERAL_ERRORS = (ValueError, TypeError, RecursionError)

_STRING = re.compile(r"""u?('[^']*'|"[^"]*")""")
_LAST_COMMA = re.compile(r",(?=\s*[)\]}])")
_STEPS = {**dict.fromkeys("([{", 1), **dict.fromkeys(")]}", -1)}
_TUPLE = "\0tuple\0"  # the one key of an object that stands for a tuple
_SPELLINGS = {"(": f"{{{json.dumps(_TUPLE)}:[", ")": "]}", "True": "true", "False": "false", "None": "null"}
_decode = json.JSONDecoder(object_hook=lambda found: tuple(found[_TUPLE]) if _TUPLE in found else found).decode


def read_literal(text: str) -> Any:
    """Strings, numbers, True, False and None, in tuples, lists and dicts. Raises one of `LITERAL_ERRORS`."""
    for escaped in "\\'\"":  # so that a quote always ends its string
        text = text.replace(f"\\{escaped}", f"\\x{ord(escaped):x}")
    pieces = _STRING.split(text)
    frame = _LAST_COMMA.sub("", "\0".join(pieces[::2]))
    if (
        sum(map(frame.count, "([{"))
        > MOST_DEPTH
        < max(itertools.accumulate(map(_STEPS.get, frame, itertools.repeat(0))))
    ):
        raise RecursionError
    for python, in_json in _SPELLINGS.items():
        frame = frame.replace(python, in_json)
    pieces[::2], pieces[1::2] = frame.split("\0"), list(map(_json_string, pieces[1::2]))
    return _decode("".join(pieces))


@functools.lru_cache(maxsize=1024)
def _json_string(quoted: str) -> str:
    text = quoted[1:-1]
    return json.dumps(text.encode("latin-1", "backslashreplace").decode("unicode_escape") if "\\" in text else text)
