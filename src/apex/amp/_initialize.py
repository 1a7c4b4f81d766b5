"""What callers borrow to cast the arguments and results of a forward themselves."""

from collections.abc import Callable
from typing import Any

from apex._runtime.nested import map_nested
from apex.amp._arguments import is_castable

__path__: list[str] = []  # as for a package, so that importing a name that is left out says why


def applier(value: Any, fn: Callable[[Any], Any]) -> Any:
    """`value`, with `fn` applied to each tensor and each other object with a `to` method, at any depth."""
    return map_nested(lambda leaf: fn(leaf) if is_castable(leaf) else leaf, value)
