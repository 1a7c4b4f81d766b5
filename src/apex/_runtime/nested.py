"""Applies a function to the values inside nested containers, keeping each container's type."""

import copy
import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

_BUILT_IN = (tuple, list, dict)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """A container in which nothing changed comes back as the same object; no container is ever modified."""
    return map_items(functools.partial(map_nested, function), value) if is_container(value) else function(value)


def is_container(value: Any) -> bool:
    # Even a mapping with a `to` method: tokenizers' batches have one that takes devices only.
    if isinstance(value, Mapping) or type(value) in _BUILT_IN:
        return True
    has_items = isinstance(value, (tuple, list)) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
    return has_items and not hasattr(value, "to")


def map_items(function: Callable[[Any], Any], container: Any) -> Any:
    """One level of `map_nested`."""
    if isinstance(container, Mapping):
        mapped = {key: function(item) for key, item in container.items()}
        changed = {key: item for key, item in mapped.items() if not is_same(item, container[key])}
        return _updated(container, changed) if changed else container
    if isinstance(container, (tuple, list)):
        items = [function(item) for item in container]
        return container if all(map(is_same, items, container)) else _refilled(container, items)
    fields = {field.name: getattr(container, field.name, None) for field in dataclasses.fields(container)}
    mapped = map_items(function, fields)
    if not is_same(mapped, fields):
        container = copy.copy(container)
        for name, item in mapped.items():
            object.__setattr__(container, name, item)  # it may be frozen
    return container


def is_same(first: Any, second: Any) -> bool:
    """`first is second`. Dynamo cannot ask that of built-in containers, so there their items answer for them."""
    if torch.compiler.is_dynamo_compiling():
        if isinstance(first, dict) and isinstance(second, dict):
            return list(first) == list(second) and all(map(is_same, first.values(), second.values()))
        if isinstance(first, (tuple, list)) and isinstance(second, (tuple, list)):
            return len(first) == len(second) and all(map(is_same, first, second))
    return first is second


def _updated(mapping: Mapping[Any, Any], changed: dict[Any, Any]) -> Mapping[Any, Any]:
    if type(mapping) is dict:
        return {**mapping, **changed}
    if isinstance(mapping, MutableMapping):
        duplicate = _copy_with_storage(mapping)
        for key, item in changed.items():
            duplicate[key] = item
        return duplicate
    try:
        return type(mapping)({**mapping, **changed})  # type: ignore[call-arg]
    except TypeError:
        return {**mapping, **changed}


def _copy_with_storage(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A copy of the container that shares only the values in it."""
    if torch.compiler.is_dynamo_compiling() and type(mapping) in (OrderedDict, defaultdict):
        return mapping.copy()  # type: ignore[attr-defined]  # Dynamo's copy.copy fails, or loses the items
    if isinstance(mapping, dict):
        return copy.copy(mapping)
    return copy.deepcopy(mapping, {id(item): item for item in mapping.values()})


def _refilled(sequence: Any, items: list[Any]) -> Any:
    if type(sequence) is list:
        return items
    if isinstance(sequence, list):
        duplicate = copy.copy(sequence)
        duplicate[:] = items
        return duplicate
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)
