"""Gives one module a subclass of its class, with the same name, whose methods go by way of its `Site`.

Unlike a `forward` set on the instance, that makes no cycle, is right in copies, and leaves that place to others.
"""

import functools
import inspect
import types
import weakref
from typing import Any

import torch
from torch import nn

from apex._optimize.site import site_of
from apex._optimize.tracing.bytecode import lines_of
from apex._optimize.training.precision import call_in_bfloat16


class StandIn(nn.Module):
    def __init_subclass__(cls, **options: Any) -> None:
        """The library's own hook, which may enter a class in its registries, is not called for a stand-in."""
        if StandIn not in cls.__bases__:
            super().__init_subclass__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(protocol)
        first, *rest = type(self).__bases__
        return (blank, tuple(rest), *reduced[2:]) if first is StandIn and reduced[1] == (type(self),) else reduced


def blank(kind: type[nn.Module]) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(stand_in_for(kind))


_stand_ins: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def stand_in_for(kind: type[nn.Module]) -> Any:
    if issubclass(kind, StandIn):
        return kind
    if (found := _stand_ins.get(kind)) is None:
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
        methods = {name: _Method(kind, name) for name in ("forward", *_helpers_of(kind))}
        found = _stand_ins[kind] = types.new_class(
            kind.__name__, (StandIn, kind), {}, lambda c: c.update(names, **methods)
        )
    return found


def _helpers_of(kind: type[nn.Module]) -> list[str]:
    """The methods of its own that its `forward` names."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    names = sorted({name for line in lines_of(code).values() for name in line.names}) if code else ()
    return [
        name
        for name in names
        if not hasattr(nn.Module, name)
        and not name.startswith("__")
        and type(inspect.getattr_static(kind, name, None)) is types.FunctionType
    ]


class _Method:
    """On the class it is the original, which code such as `type(self).forward is wrapper` must find."""

    def __init__(self, kind: type[nn.Module], name: str) -> None:
        def run(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (site := site_of(module)) is None or not site.is_traced:
                return getattr(kind, name)(module, *args, **kwargs)
            return site.call(module, name, getattr(kind, name), args, kwargs)

        @functools.wraps(getattr(kind, name))
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if name == "forward" and (site := site_of(module)) is not None and site.casts_inputs:
                return call_in_bfloat16(run, module, args, kwargs, site.autocasts)
            return run(module, args, kwargs)

        method.__code__ = method.__code__.replace()  # torch.compile limits how often it compiles one code object
        self._kind, self._name, self._method = kind, name, method

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        return getattr(self._kind, self._name) if module is None else self._method.__get__(module)
