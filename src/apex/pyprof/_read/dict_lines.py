"""Reads .dict files: ours, which hold their costs, and NVIDIA Apex's."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from apex.pyprof._costs.registry import MOST_WORK, Cost
from apex.pyprof._dict_format import CONTEXT_KEYS, KEYS, ROW_KEYS
from apex.pyprof._kernel_names import shorten
from apex.pyprof._literals import LITERAL_ERRORS, read_literal
from apex.pyprof._read.costing import share_out
from apex.pyprof._read.files import MOST_ITEM_CHARACTERS, BadInput, Text
from apex.pyprof._read.old_rows import cost_old_rows
from apex.pyprof._rows import Context, Operation, Row

_FIRST_KEY, *_LATER_KEYS = KEYS
_SEPARATORS = [f", {key!r}: " for key in _LATER_KEYS]


def read_dict_lines(text: Text) -> list[Row]:
    rows, old = [], []
    groups: list[list[Row]] = []
    open_groups: dict[int, list[Row]] = {}
    for number, line in enumerate(_lines(text), 1):
        text.count_item()
        if not (line := line.strip().removeprefix("\ufeff")):  # joined files keep their marks
            continue
        try:
            row, place = _row(_fields_in_our_order(line) or _fields(line))
        except BadInput as error:
            raise BadInput(f"line {number} {error}") from None
        rows.append(row)
        if len(place) != 2:
            old.append(row)
        elif place[1] and place[0] in open_groups:
            open_groups[place[0]].append(row)
        else:
            groups.append([row])
            open_groups[place[0]] = groups[-1]
    for members in groups:
        share_out(max((row.operation for row in members), key=lambda operation: operation.cost[:2]), members)
    cost_old_rows(old)
    return rows


def _lines(text: Text) -> Iterator[str]:
    rest, chunk = "", text.head
    while chunk:
        pending = rest + chunk
        *whole, rest = pending.split("\n" if "\n" in pending else "\r")
        if max(map(len, (*whole, rest))) > MOST_ITEM_CHARACTERS:
            raise BadInput(f"one of its lines is longer than the limit of {MOST_ITEM_CHARACTERS >> 20} MiB")
        yield from whole
        chunk = text.read()
    yield rest


def _fields(line: str) -> dict[str, Any]:
    try:
        fields = read_literal(line)
    except LITERAL_ERRORS as error:
        if isinstance(error, RecursionError):
            raise BadInput("is nested too deeply") from None
        is_cut = line.startswith("{") and line.count("{") > line.count("}")
        raise BadInput("is truncated" if is_cut else "is not a dict of plain values") from None
    if type(fields) is not dict or "kDuration" not in fields or not {"kShortName", "kLongName"} & fields.keys():
        raise BadInput("is not a kernel's dict: it needs the keys kDuration and kShortName")
    return {key: _checked(key, value) for key, value in fields.items() if key in KEYS}


def _fields_in_our_order(line: str) -> dict[str, Any] | None:
    """Several times faster than `_fields`, because most values repeat from line to line. None if it does not apply."""
    opening, texts = f"{{{_FIRST_KEY!r}: ", []
    if not (line.startswith(opening) and line.endswith("}")):
        return None
    rest = line[len(opening) : -1]
    for separator in _SEPARATORS:
        text, found, rest = rest.partition(separator)
        if not found:
            return None
        texts.append(text)
    try:
        return dict(zip(KEYS, map(_value_of, KEYS, (*texts, rest))))
    except LITERAL_ERRORS:  # a name holds what looks like a key
        return None


@functools.lru_cache(maxsize=16384)
def _value_of(key: str, text: str) -> Any:
    return _checked(key, int(text) if text.isdecimal() else read_literal(text))


def _checked(key: str, value: Any) -> Any:
    kind = KEYS[key][1]
    is_list = isinstance(kind, list)
    items, wanted = (value, kind[0]) if is_list else ([value], kind)
    if type(items) not in (list, tuple) or not _are_all(wanted, items):
        raise BadInput(f"has a {key} that is not {'a list of ' if is_list else 'of type '}{wanted.__name__}")
    items = tuple(map(sys.intern, items) if wanted is str else items)
    return items if is_list else items[0]


def _are_all(kind: Any, items: Any) -> bool:
    return set(map(type, items)) <= {kind} and (kind is not int or max(map(abs, items), default=0) < MOST_WORK)


def _row(fields: dict[str, Any]) -> tuple[Row, tuple[int, ...]]:
    """A key that is missing is left to its default."""
    given, why = (
        {name: fields[k] for k, (name, _) in keys.items() if k in fields} for keys in (ROW_KEYS, CONTEXT_KEYS)
    )
    cost = Cost(fields.get("flops", 0), fields.get("bytes", 0), fields.get("params", {}), fields.get("dtypes", ()))
    if min(given["duration"], cost.flops, cost.bytes) < 0:
        raise BadInput("has a negative duration or cost")
    given.setdefault("name", given.get("short_name"))
    given.setdefault("short_name", shorten(given["name"]))
    operation = Operation(Context(**why), fields.get("operator", ""), fields.get("family", ""), cost)
    return Row(operation, **{"device": 0, "stream": 0, **given}), fields.get("operation", ())
