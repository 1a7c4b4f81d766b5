"""Applies a function to the values inside nested containers, keeping each container's type."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

_BUILT_IN = (tuple, list, dict)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """A container in which nothing changed comes back as the same object; no container is ever modified."""
    if isinstance(value, Mapping):
        # Even one with a `to` method: tokenizers' batches have one that takes devices only.
        mapped = {key: map_nested(function, item) for key, item in value.items()}
        changed = {key: item for key, item in mapped.items() if item is not value[key]}
        return _updated(value, changed) if changed else value
    if isinstance(value, (tuple, list)) and (type(value) in _BUILT_IN or not hasattr(value, "to")):
        items = [map_nested(function, item) for item in value]
        return value if all(map(operator.is_, items, value)) else _refilled(value, items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "to"):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        mapped = map_nested(function, fields)
        if mapped is not fields:
            value = copy.copy(value)
            for name, item in mapped.items():
                object.__setattr__(value, name, item)  # it may be frozen
        return value
    return function(value)


def _updated(mapping: Mapping[Any, Any], changed: dict[Any, Any]) -> Mapping[Any, Any]:
    if type(mapping) is dict:
        return {**mapping, **changed}
    if isinstance(mapping, MutableMapping):
        # Only a dict's own copy is sure not to share its storage with the original.
        duplicate = copy.copy(mapping) if isinstance(mapping, dict) else _copy_with_storage(mapping)
        for key, item in changed.items():
            duplicate[key] = item
        return duplicate
    try:
        return type(mapping)({**mapping, **changed})  # type: ignore[call-arg]
    except TypeError:
        return {**mapping, **changed}


def _copy_with_storage(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A deep copy of the container that shares the values in it."""
    return copy.deepcopy(mapping, {id(item): item for item in mapping.values()})


def _refilled(sequence: Any, items: list[Any]) -> Any:
    if type(sequence) is list:
        return items
    if isinstance(sequence, list):
        duplicate = copy.copy(sequence)
        duplicate[:] = items
        return duplicate
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)
