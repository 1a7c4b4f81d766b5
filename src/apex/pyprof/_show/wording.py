"""Numbers, lists and costs as text."""

from collections.abc import Iterable
from typing import Any

from apex.pyprof._calls import short_dtype
from apex.pyprof._costs.registry import Cost


def joined(values: Iterable[Any], separator: str = ",") -> str:
    return separator.join(map(str, values)) or "-"


def params_text(cost: Cost) -> str:
    fields = [*(f"{key}={value}" for key, value in cost.params.items()), *map(short_dtype, filter(None, cost.dtypes))]
    return "".join(f"{field}," for field in fields).replace(" ", "") or "na=na,"


def ratio(numerator: float, denominator: float) -> str:
    """To three figures or more, and never with an exponent."""
    if not numerator or not denominator:
        return "-"
    value = numerator / denominator
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 4}f}"


def percent(part: float | None, whole: float) -> str:
    return "-" if part is None or not whole else f"{100 * part / whole:.1f}%"


def milliseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:,.3f} ms"
