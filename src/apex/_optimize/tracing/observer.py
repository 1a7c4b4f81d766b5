"""Watches traced Python line by line. It notes what may be read, and stops the code before any other effect."""

import collections
import contextvars
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from apex._optimize.tracing import sizes
from apex._optimize.tracing.bytecode import lines_of
from apex._optimize.tracing.operators import KNOWN
from apex._optimize.tracing.reach import Reach
from apex._optimize.tracing.refusal import Refusal
from apex._optimize.tracing.signature import mapped
from apex._runtime.torch_private.calls import CALL_ATTRIBUTES, hook_tables, is_compiled

# Their own lines are not watched, but what they call is.
_TRUSTED = frozenset({"torch.nn.functional", "torch.functional", "torch._tensor", "torch._jit_internal"})
_MODULE_CODE = frozenset({"__getattr__", "_call_impl", "_wrapped_call_impl"})
# Neither they nor what they call have an effect.
_HARMLESS = frozenset({"inspect", "typing", "abc", "torch.overrides"})

_LOOKUPS = (getattr, hasattr)
_PURE_FUNCTIONS = frozenset(
    {
        *(*_LOOKUPS, abs, all, any, callable, divmod, isinstance, issubclass, iter, len, max, min, round, sorted, sum),
        *(torch.get_default_dtype, torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_grad_enabled),
        torch.promote_types,
        *(function for function in vars(math).values() if callable(function)),
    }
)
_QUESTIONS = frozenset({"index", "_is_tracing", "_get_tracing_state"})  # a traced call is never one of TorchScript's
# A change to a container that outlives the call is found afterwards, and undone.
_DATA = (str, bytes, int, float, tuple, frozenset, list, dict, set, collections.OrderedDict)


class Observer:
    """For one thread, which does nothing else. `admit` may refuse a module that is about to be called."""

    def __init__(self, reach: Reach, admit: Callable[[nn.Module], None]) -> None:
        self._reach, self._admit = reach, admit
        self._unwatched: types.FrameType | None = None
        self._calls: list[tuple[types.FrameType, nn.Module]] = []
        self._refused: tuple[nn.Module | None, str] | None = None

    def refuse(self, why: object) -> None:
        """The first reason is kept, since the model may catch the exception."""
        self._refused = self._refused or (self._calls[-1][1] if self._calls else None, str(why))

    def refusal(self, paths: dict[Any, str]) -> str:
        if self._refused is None:
            return ""
        module, why = self._refused
        return f"{paths.get(module) or ('it' if module is None else type(module).__name__)} {why}"

    def current_path(self, paths: dict[Any, str]) -> str:
        """Of the innermost of these modules that is running."""
        return next((paths[module] for _, module in reversed(self._calls) if module in paths), "")

    def start(self) -> None:
        sys.settrace(self._on_frame)
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        sys.setprofile(None)
        sys.settrace(None)

    def check_call(self, module: nn.Module) -> None:
        self._reach.visit(module)
        self._reach.add_names(CALL_ATTRIBUTES)
        for table in hook_tables(module):
            self._reach.add_length(table)
        if any(hook_tables(module)):
            raise Refusal("has hooks")
        if "forward" in vars(module):
            raise Refusal("has had its forward replaced")

    def _on_frame(self, frame: types.FrameType, event: str, _: Any) -> Any:
        return None if self._unwatched or _is_trusted(frame) else self._on_line

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "line" and not self._unwatched:
            self._guarded(self._check_line, frame)
        return self._on_line

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._unwatched:
            if event == "return" and frame is self._unwatched:
                self._unwatched = None
        elif event == "call":
            self._guarded(self._enter, frame)
        elif event == "return" and self._calls and self._calls[-1][0] is frame:
            self._calls.pop()
        elif event == "c_call" and not _is_trusted(frame):
            self._guarded(self._check_builtin, frame, argument)

    def _guarded(self, check: Callable[..., None], *arguments: Any) -> None:
        try:
            check(*arguments)
        except Refusal as refusal:
            self.refuse(refusal)
            raise

    def _enter(self, frame: types.FrameType) -> None:
        package, code = frame.f_globals.get("__name__", ""), frame.f_code
        if package in _HARMLESS or package == sizes.__name__:
            self._unwatched = frame
        elif code is nn.Module.__call__.__code__:
            module = frame.f_locals["self"]
            self._calls.append((frame, module))
            self.check_call(module)
            if is_compiled(module):
                raise Refusal("is compiled")
            self._admit(module)
        elif code is nn.Module.__getattr__.__code__:
            self._reach.add_names([frame.f_locals["name"]])
        elif not _is_trusted(frame):
            self._reach.add_names([code.co_name])

    def _check_line(self, frame: types.FrameType) -> None:
        line = lines_of(frame.f_code)[frame.f_lineno]
        if line.written:
            raise Refusal(f"sets `{line.written}` in {frame.f_code.co_name}")
        for name in line.imports:
            if name not in sys.modules:
                raise Refusal(f"imports `{name}`")
            self._reach.visit(sys.modules[name.partition(".")[0]])
            self._reach.add_names(name.split("."))
        for name in line.globals & frame.f_globals.keys():
            self._reach.read(frame.f_globals, name)
        self._reach.add_names(line.names)
        if "__dict__" in line.names:
            self._add_computed_names(frame)

    def _check_builtin(self, frame: types.FrameType, function: Any) -> None:
        holder, name = getattr(function, "__self__", None), function.__name__
        if function in _LOOKUPS:
            self._add_computed_names(frame)
        elif (
            isinstance(holder, (Tensor, *_DATA))
            or holder is tuple
            or function in _PURE_FUNCTIONS
            or isinstance(holder, contextvars.ContextVar)
            or (function is id and not _may_hold_tensor(frame))
        ):
            return
        elif not (name in KNOWN or name in _QUESTIONS) or not (function.__module__ or "").startswith(("torch", "_op")):
            raise Refusal(f"calls `{name}` in {frame.f_code.co_name}")

    def _add_computed_names(self, frame: types.FrameType) -> None:
        variables = list(frame.f_locals.values())
        self._reach.add_names(value for value in variables if type(value) is str)
        if lines_of(frame.f_code)[frame.f_lineno].may_build_name:
            self._reach.add_every_name()


def _may_hold_tensor(frame: types.FrameType) -> bool:
    """Whether a variable on the current line does. A stand-in has not the identity of the real tensor."""
    values: list[Any] = []
    mapped(values.append, [frame.f_locals.get(name) for name in lines_of(frame.f_code)[frame.f_lineno].variables])
    return any(isinstance(value, Tensor) for value in values)


def _is_trusted(frame: types.FrameType) -> bool:
    package = frame.f_globals.get("__name__", "")
    return (
        package in _TRUSTED
        or package.startswith("apex._optimize.")
        or (package == nn.Module.__module__ and frame.f_code.co_name in _MODULE_CODE)
    )
