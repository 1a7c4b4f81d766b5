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

from apex._optimize.compiled import keeping_only_products, wide_linear
from apex._optimize.site import site_of
from apex._optimize.tracing.bytecode import lines_of
from apex._optimize.training.precision import call_in_bfloat16


class StandIn(nn.Module):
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
        methods = {name: _method(kind, name) for name in ("forward", *_helpers_of(kind))}
        body = {"__module__": kind.__module__, "__doc__": kind.__doc__, **methods}
        # It is named afterwards, so that it cannot take the place of `kind` in a registry of subclasses.
        found = types.new_class(f"Optimized{kind.__name__}", (StandIn, kind), {}, lambda names: names.update(body))
        found.__name__, found.__qualname__, _stand_ins[kind] = kind.__name__, kind.__qualname__, found
    return found


def can_be_subclassed(kind: type[nn.Module]) -> bool:
    forward = inspect.getattr_static(kind, "forward")
    if type(forward) is not types.FunctionType or forward is nn.Module.forward:
        return False
    bases = [base for base in kind.__mro__ if base is not nn.Module]
    codes = [value.__code__ for base in bases for value in vars(base).values() if type(value) is types.FunctionType]
    lines = [line for code in codes if "super" in code.co_names for line in lines_of(code).values()]
    # `super(type(self), self)` would never end.
    if any("super" in line.globals and ("type" in line.globals or "__class__" in line.names) for line in lines):
        return False
    try:
        stand_in_for(kind)
    except Exception:  # its `__init_subclass__` objects
        return False
    return True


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


def _method(kind: type[nn.Module], name: str) -> Any:
    def run(module: nn.Module, args: Any, kwargs: Any) -> Any:
        site, plain = site_of(module), getattr(kind, name)
        if site is None or not site.is_traced:
            return plain(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            return site.call(module, name, plain, args, kwargs)
        if site.is_mlp and name == "forward":
            return keeping_only_products(plain, module, args, kwargs)
        if plain is nn.Linear.forward and "fp8" in site.kinds:
            return wide_linear(module, *args, **kwargs)  # type: ignore[arg-type]
        return plain(module, *args, **kwargs)

    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if name == "forward" and (site := site_of(module)) is not None and site.casts_inputs:
            return call_in_bfloat16(run, module, args, kwargs, site.autocasts)
        return run(module, args, kwargs)

    for function in run, method:  # torch.compile limits how often it compiles one code object
        function.__code__ = function.__code__.replace()
    return functools.wraps(getattr(kind, name))(method)
