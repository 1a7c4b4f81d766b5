"""Gives a model its casts of inputs and outputs. It can still be copied, saved and replicated."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from apex._runtime.nested import map_nested
from apex._runtime.precision import HALF_DTYPES
from apex.amp import _casts
from apex.amp._arguments import CastArguments, cast_leaf


@dataclasses.dataclass(frozen=True)
class Boundary:
    """What happens around a model's forward. A dtype of None casts nothing."""

    inputs: torch.dtype | None = None
    outputs: torch.dtype | None = None
    follows_o1: bool = False

    def call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # DataParallel hands its replicas' threads the caller's autocast flag itself.
        if self.follows_o1 and _casts.is_unmanaged_thread() and not getattr(module, "_is_replica", False):
            forward = _casts.casts(True)(forward)
        result = forward(*args, **kwargs) if self.inputs is None else _call_cast(self.inputs, forward, args, kwargs)
        if self.outputs is None:
            return result
        if isinstance(result, Tensor):
            return cast_leaf(self.outputs, result)
        return map_nested(functools.partial(cast_leaf, self.outputs), result)


def _call_cast(dtype: torch.dtype, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    arguments = CastArguments(dtype)
    args = [arguments.cast(value) for value in args]
    kwargs = {name: arguments.cast(value) for name, value in kwargs.items()} if kwargs else kwargs
    if torch.compiler.is_dynamo_compiling():  # which cannot resume inside `try` after a graph break
        result = forward(*args, **kwargs)
        arguments.write_back()
        return result
    try:
        return forward(*args, **kwargs)
    finally:
        arguments.write_back()


def set_boundary(model: nn.Module, boundary: Boundary) -> None:
    """A forward stored on the instance would make copies and replicas run the original, so the class is changed."""
    vars(model)["_amp_boundary"] = boundary
    if isinstance(vars(model).get("forward"), _InstanceForward):
        return
    if "forward" in vars(model) or isinstance(model, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        vars(model)["forward"] = _InstanceForward(model, model.forward)  # these keep their forward outside the class
    elif "_amp_base" not in vars(type(model)):
        model.__class__ = _subclass_of(cast(Any, type(model)))


class _InstanceForward:
    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.__wrapped__ = module, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self.module)["_amp_boundary"].call(self.module, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


@functools.cache
def _subclass_of(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._amp_boundary.call(self, functools.partial(base.forward, self), args, kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        rebuild, arguments, *rest = base.__reduce_ex__(self, max(protocol, 2))
        is_default = type(self) is subclass and arguments == (subclass,)
        return (_new_model, (base,), *rest) if is_default else (rebuild, arguments, *rest)

    def prepare_scriptable(self: Any) -> Any:
        plain = base.__new__(base)
        vars(plain).update(vars(self))
        return plain

    members = {"forward": forward, "__reduce_ex__": reduce, "_amp_base": base, "_amp_boundary": Boundary()}
    if not hasattr(base, "__prepare_scriptable__"):
        members["__prepare_scriptable__"] = prepare_scriptable
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    subclass = type(base)(base.__name__, (base,), {**members, **names})
    return subclass


def _new_model(base: Any) -> Any:
    """Pickled models name this function, and `Boundary`."""
    subclass = _subclass_of(base)
    return subclass.__new__(subclass)


class O2StateDictHook:
    """Widens a module's 16-bit entries to float32. PyTorch's ONNX exporter finds it by this name, to turn it off."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        for name, tensor in own:
            value = state.get(prefix + name)
            # With keep_vars, the caller (a tracer, say) needs the very tensors.
            if isinstance(value, Tensor) and value is not tensor and value.dtype in HALF_DTYPES:
                state[prefix + name] = value.float()


def widen_state_dicts(model: nn.Module) -> None:
    for module in model.modules():
        if not any(isinstance(hook, O2StateDictHook) for hook in module._state_dict_hooks.values()):
            nn.Module.register_state_dict_post_hook(module, O2StateDictHook())  # a ScriptModule hides its own
