"""The Python state that traced code could have read, and a quick check that none of it has changed."""

import collections
import contextvars
import enum
import functools
import numbers
import operator
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from apex._optimize.tracing.refusal import Refusal
from apex._optimize.tracing.signature import CONSTANTS, Meta, mapped
from apex._runtime.torch_private.calls import child_table, tensor_tables

_UNCHANGING = (
    *CONSTANTS,
    *(bytes, numbers.Number, range, slice, frozenset, enum.Enum, torch.finfo, torch.layout, torch.Size),
    *(types.BuiltinFunctionType, types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType),
    *(type(functools.cache(len)), type(Meta.shape)),  # a cached function; the field of a named tuple
)
_CONTAINERS = (dict, collections.OrderedDict, list, set, tuple)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # flags: a class written in Python has the first alone
_LIBRARIES = frozenset({"torch", *sys.stdlib_module_names})


class Reach:
    """From the root and the globals, it follows every attribute whose name the code has used, on any object."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._names: set[str] = set()
        self._namespaces: list[tuple[Mapping[str, Any], bool]] = []
        self._seen: dict[int, Any] = {}
        self._items: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self._attributes: list[tuple[Any, str, Any]] = []
        self._instances: list[Any] = []
        self._lengths: list[tuple[Any, int]] = []
        self._copies: list[tuple[Any, Any]] = []
        self.places: list[tuple[Any, Any, Tensor]] = []  # of the tensors, which may be replaced by others like them

    def add_names(self, names: Iterable[str]) -> None:
        if new := sorted(set(names) - self._names):
            self._names.update(new)
            for namespace, is_library in self._namespaces[:]:
                self._read_named(namespace, new, is_library)

    def add_every_name(self) -> None:
        """Of every object so far, for code that computes the name of an attribute."""
        objects = [value for value in self._seen.values() if not isinstance(value, (type, types.ModuleType))]
        self.add_names(name for value in objects for name in getattr(value, "__dict__", ()) if name[:1] != "_")

    def add_length(self, container: Any) -> None:
        if all(container is not other for other, _ in self._lengths):
            self._lengths.append((container, len(container)))

    def add_library_class(self, kind: type) -> None:
        """Its own attributes, and not what they lead to."""
        self._add_namespace(self._counted(vars(kind)), is_library=True)

    def read(self, container: Any, key: Any, is_library: bool = False) -> None:
        if (id(container), key) in self._items:
            return
        value = container[key]
        self._items[id(container), key] = container, key, value
        if isinstance(value, Tensor):
            self.places.append((container, key, value))
        # A library's module has many names that only happen to be the model's too.
        elif not is_library or (isinstance(value, (types.ModuleType, Mapping)) and key != "modules"):
            self.visit(value)

    def visit(self, value: Any) -> None:
        if isinstance(value, _UNCHANGING) or id(value) in self._seen or type(value) is object:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.ModuleType):
            self._add_namespace(vars(value), value.__name__.partition(".")[0] in _LIBRARIES)
        elif isinstance(value, type):
            for kind in value.__mro__:
                self.visit(kind)
            if _is_python_class(value):
                self._add_namespace(self._counted(vars(value)))
        elif isinstance(value, types.FunctionType):
            self._read_attributes(value, *[name for name in ("__defaults__", "__kwdefaults__") if getattr(value, name)])
            for cell in value.__closure__ or ():
                self._read_attributes(cell, "cell_contents")
        elif isinstance(value, contextvars.ContextVar):
            self._read_attributes(_InContext(value), "value")
        elif parts := _parts_of(value):
            for part in parts:
                self.visit(part)
        elif type(value) in _CONTAINERS:
            self._read_all(value)
        else:
            self._visit_instance(value)

    def undo_changes(self) -> bool:
        """Put back what the traced code did to lists, dicts and sets. Whether it did anything."""
        changed = [(now, copy) for now, copy in self._copies if _contents(now) != _contents(copy)]
        for container, copy in changed:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(copy)
        return bool(changed)

    def assumptions(self) -> "Assumptions":
        items = [item for item in self._items.values() if not isinstance(item[2], Tensor)]
        items = [item for item in items if type(item[0]) is not tuple]  # which cannot change
        return Assumptions(self._root, items, self._attributes, self._instances, self._lengths, self.places)

    def _visit_instance(self, value: Any) -> None:
        kinds = [kind for kind in type(value).__mro__[:-1] if kind not in (*_CONTAINERS, types.SimpleNamespace)]
        has_slots = any(vars(kind).get("__slots__") for kind in kinds)
        if (
            has_slots
            or not all(map(_is_python_class, kinds))
            or not (isinstance(value, tuple) or hasattr(value, "__dict__"))
        ):
            raise Refusal(f"may read a {type(value).__name__}, whose changes cannot be seen")
        self._instances.append(value)
        self.visit(type(value))
        if isinstance(value, _CONTAINERS):
            self._read_all(value)
        if isinstance(value, nn.Module):
            self._read_all(child_table(value))
            for table in tensor_tables(value):
                self._seen[id(table)] = table
                self._add_namespace(self._copied(table))
        if hasattr(value, "__dict__"):
            self._add_namespace(self._copied(vars(value)))

    def _counted(self, container: Any) -> Any:
        self._lengths.append((container, len(container)))
        return container

    def _copied(self, container: Any) -> Any:
        self._copies.append((container, container.copy()))
        return self._counted(container)

    def _read_all(self, container: Any) -> None:
        self._seen[id(container)] = container
        if not isinstance(container, tuple):
            self._copied(container)
        if isinstance(container, set):
            self._attributes.append((_Members(container), "are_same", True))
        else:
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                self.read(container, key)

    def _add_namespace(self, namespace: Mapping[str, Any], is_library: bool = False) -> None:
        self._namespaces.append((namespace, is_library))
        self._read_named(namespace, sorted(self._names & namespace.keys()), is_library)

    def _read_named(self, namespace: Mapping[str, Any], names: list[str], is_library: bool) -> None:
        for name in names:
            if name in namespace:
                self.read(namespace, name, is_library)

    def _read_attributes(self, holder: Any, *names: str) -> None:
        for name in names:
            try:
                value = getattr(holder, name)
            except ValueError:  # an empty cell
                continue
            self._attributes.append((holder, name, value))
            self.visit(value)


class Assumptions:
    """It is checked at every call, so its loops run in C. It does not hold the root, which holds it."""

    def __init__(
        self, root: Any, items: list[Any], attributes: list[Any], instances: list[Any], lengths: list[Any], places: Any
    ) -> None:
        own = vars(root)
        self._kind, self._own_length = type(root), len(own)
        self._own = _columns([item[1:] for item in items if item[0] is own], 2)
        self._items = _columns([item for item in items if item[0] is not own], 3)
        self._attributes = _columns(attributes, 3)
        self._instances = _columns([(value, type(value)) for value in instances if value is not root], 2)
        self._lengths = _columns([item for item in lengths if item[0] is not own], 2)
        self._places = [(None if container is own else container, key) for container, key, _ in places]
        self._tensors = _description([tensor for _, _, tensor in places])

    def state(self, root: Any) -> list[Tensor] | None:
        """The tensors that are in the places now, or None if anything has changed."""
        own, (keys, values), (counted, lengths) = vars(root), self._own, self._lengths
        try:
            if (
                type(root) is self._kind
                and len(own) == self._own_length
                and all(map(operator.is_, map(own.__getitem__, keys), values))
                and all(map(operator.is_, map(type, self._instances[0]), self._instances[1]))
                and list(map(len, counted)) == lengths
                and all(map(operator.is_, map(operator.getitem, *self._items[:2]), self._items[2]))
                and all(map(operator.is_, map(getattr, *self._attributes[:2]), self._attributes[2]))
            ):
                tensors = [(own if container is None else container)[key] for container, key in self._places]
                return tensors if _description(tensors) == self._tensors else None
        except (LookupError, AttributeError, ValueError):
            pass
        return None


class _InContext:
    """A wrapper may set the variable to a new container with the same contents for each call."""

    def __init__(self, variable: contextvars.ContextVar[Any]) -> None:
        self._variable, self._first = variable, variable.get(...)

    @property
    def value(self) -> Any:
        now = self._variable.get(...)
        return self._first if now is self._first or mapped(id, now) == mapped(id, self._first) else now


class _Members:
    def __init__(self, members: set[Any]) -> None:
        self._members, self._copy = members, frozenset(members)

    @property
    def are_same(self) -> bool:
        return self._members == self._copy


_META = operator.attrgetter("__class__", "shape", "dtype", "device")


def _description(tensors: list[Tensor]) -> tuple[Any, ...]:
    identities = list(map(id, tensors))
    return list(map(_META, tensors)), list(map(identities.index, identities))


def _columns(rows: list[Any], count: int) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(count)]


def _contents(container: Any) -> Any:
    if isinstance(container, dict):
        return [(key, id(value)) for key, value in container.items()]
    return container if isinstance(container, set) else list(map(id, container))


def _is_python_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _parts_of(value: Any) -> tuple[Any, ...]:
    """What is in a wrapper that cannot be changed."""
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return (value.fget,)
    return ()
