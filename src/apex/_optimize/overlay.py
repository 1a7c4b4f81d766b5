"""A function's own code, run with other values for some of its globals. Neither it nor its module is changed."""

import types
from collections.abc import Callable
from typing import Any

from torch import nn

from apex._optimize.tracing.bytecode import lines_of


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], replaced: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")}, **replaced)
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._real[name]


def with_helpers(function: Any, stand_in: Callable[[dict[str, Any], str], Any]) -> Any:
    """`function`, in which each global function that it names is `stand_in(its globals, the name)`."""
    if type(function) is not types.FunctionType:
        return function
    if wrapped := getattr(function, "__wrapped__", None):
        inner = with_helpers(wrapped, stand_in)
        cells = tuple(types.CellType(inner) if _holds(cell, wrapped) else cell for cell in function.__closure__ or ())
        return function if inner is wrapped else _copy(function, function.__globals__, cells)
    replaced = {name: stand_in(function.__globals__, name) for name in _helpers_of(function)}
    return _copy(function, _Globals(function.__globals__, replaced), function.__closure__) if replaced else function


def _helpers_of(function: types.FunctionType) -> set[str]:
    """Not those whose identity it may ask for. None, if it could write a global."""
    lines = lines_of(function.__code__).values()
    if _may_set_global(function.__code__):
        return set()
    names = {name for line in lines for name in line.globals}
    names -= {name for line in lines if line.compares_identity for name in line.globals}
    return {name for name in names if isinstance(function.__globals__.get(name), (types.FunctionType, nn.Module))}


def _may_set_global(code: types.CodeType) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    lines = lines_of(code).values()
    return any(line.sets_global or "globals" in line.globals for line in lines) or any(map(_may_set_global, inner))


def _holds(cell: types.CellType, value: Any) -> bool:
    return cell == types.CellType(value)


def _copy(function: types.FunctionType, scope: dict[str, Any], closure: Any) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure or None)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
