"""O1's casts for callers' own functions: the decorators, and the attributes registered to be wrapped in them."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex.amp import _casts
from apex.amp._autograd_casts import replace
from apex.amp.lists import functional_overrides, tensor_overrides, torch_overrides

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


def half_function(fn: Function) -> Function:
    """Under O1, cast the floating-point tensor arguments of `fn` to float16."""
    return _casting(fn, lambda tensors: torch.float16)


def float_function(fn: Function) -> Function:
    """Under O1, cast the floating-point tensor arguments of `fn` to float32."""
    return _casting(fn, lambda tensors: torch.float32)


def promote_function(fn: Function) -> Function:
    """Under O1, cast the floating-point tensor arguments of `fn` to the widest dtype among them."""
    return _casting(fn, lambda tensors: functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors]))


def _casting(fn: Function, choose: Callable[[list[Tensor]], torch.dtype]) -> Function:
    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _casts.are_on() and (tensors := [t for value in (*args, *kwargs.values()) for t in _eligible(value)]):
            dtype = choose(tensors)
            args = tuple(_cast(value, dtype) for value in args)
            kwargs = {name: _cast(value, dtype) for name, value in kwargs.items()}
        return fn(*args, **kwargs)

    return call


def _eligible(value: Any) -> list[Tensor]:
    """`value` if it is a floating-point tensor on O1's kind of device, or its items if they all are."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() and value.device.type == _casts.O1.device_type else []
    if isinstance(value, (list, tuple)) and all(parts := [_eligible(item) for item in value]):
        return [tensor for part in parts for tensor in part]
    return []


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if not _eligible(value):
        return value
    if isinstance(value, Tensor):
        return value.to(dtype)
    items = [_cast(item, dtype) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


_registered: dict[tuple[int, str], tuple[Any, Decorator]] = {}
_LISTS: list[tuple[Any, Any, str, frozenset[str], Decorator]] = [
    (module.MODULE, module, kind, frozenset(getattr(module, kind)), decorator)
    for module in (functional_overrides, torch_overrides, tensor_overrides)
    for kind, decorator in (("FP16_FUNCS", half_function), ("FP32_FUNCS", float_function), ("CASTS", promote_function))
]


def register(owner: Any, name: str, decorator: Decorator) -> None:
    if not hasattr(owner, name):
        raise ValueError(f"{owner!r} has no attribute {name!r} to register.")
    _registered[id(owner), name] = owner, decorator
    if _casts.O1.device_type is not None:
        _wrap(owner, name, decorator, _casts.O1.undo)


def wrap_registered(undo: contextlib.ExitStack) -> None:
    """Wrap what was registered, and the names that callers have added to `amp.lists`."""
    for owner, module, kind, built_in, decorator in _LISTS:
        for name in dict.fromkeys(getattr(module, kind)):
            if name not in built_in and hasattr(owner, name):
                _wrap(owner, name, _beyond_autocast(decorator), undo)
    for (_, name), (owner, decorator) in _registered.items():
        _wrap(owner, name, decorator, undo)


def _beyond_autocast(decorator: Decorator) -> Decorator:
    """For PyTorch's own functions, whose arguments autocast would otherwise cast back."""
    return lambda fn: decorator(_casts.casts(False)(fn))


def _wrap(owner: Any, name: str, decorator: Decorator, undo: contextlib.ExitStack) -> None:
    wrapped = decorator(getattr(owner, name))
    is_unbound = isinstance(inspect.getattr_static(owner, name, None), (staticmethod, classmethod))
    replace(owner, name, staticmethod(wrapped) if is_unbound and isinstance(owner, type) else wrapped, undo)
