"""Standing between a caller and an optimizer: in one of its methods, or as an object around it."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from apex._mixed_precision.claims import check_unclaimed
from apex._mixed_precision.groups import MasteredGroups

Method = Callable[..., Any]


def wrap_method(optimizer: Any, name: str, handler: Method) -> None:
    """On this instance, a call of the method becomes `handler(optimizer, the method as it was, *args, **kwargs)`.

    It stays a bound method with the same attributes and signature, since schedulers and GradScaler read those.
    """
    plain = getattr(optimizer, name)

    @functools.wraps(getattr(plain, "__func__", plain))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(self, plain, *args, **kwargs)

    setattr(optimizer, name, types.MethodType(method, optimizer))


def is_unwrapped(optimizer: Any, step: Any) -> bool:
    """Whether `step` is the class's own, as opposed to someone's wrapper that may do more. A scheduler's does not."""
    function = step.__wrapped__ if getattr(step, "_wrapped_by_lr_sched", False) else getattr(step, "__func__", None)
    return function is type(optimizer).step


def split_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Callable[[Any], tuple[Any, Any]]]:
    """The closure among a step's arguments, or None; and what gives those arguments with another in its place."""
    if args and callable(args[0]):
        return args[0], lambda other: ((other, *args[1:]), kwargs)
    if callable(kwargs.get("closure")):
        return kwargs["closure"], lambda other: (args, {**kwargs, "closure": other})
    return None, lambda other: (args, kwargs)


class OptimizerWrapper(torch.optim.Optimizer):
    """An `Optimizer`, so that schedulers accept it, whose groups, state and hooks are those of another."""

    _inner_name = "optimizer"  # the attribute that holds it
    # Whatever the inner optimizer can do, `found_inf` set on the wrapper would not reach it.
    _step_supports_amp_scaling = False

    def __init__(self, inner: Any) -> None:
        if not hasattr(inner, "param_groups"):
            raise TypeError(f"{type(self).__name__} wraps an optimizer, but was given a {type(inner).__name__}.")
        if getattr(type(self), "_scales_the_loss", False):
            check_unclaimed(inner)
        setattr(self, self._inner_name, inner)

    @property
    def _inner(self) -> Any:
        return self.__dict__[self._inner_name]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The inner optimizer's groups."""
        return self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._inner.param_groups = groups

    @property
    def state(self) -> Any:
        """The inner optimizer's state."""
        return self._inner.state

    @state.setter
    def state(self, state: Any) -> None:
        self._inner.state = state

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the inner optimizer's gradients."""
        self._inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the inner optimizer."""
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state dict."""
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict into the inner optimizer."""
        self._inner.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._inner_name not in self.__dict__:
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "step"}  # a scheduler's patch

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return repr(self._inner)


def before_step(optimizer: Any) -> None:
    """For a wrapper that reads the groups: have them hold the weights and gradients that its step will use."""
    groups = getattr(optimizer, "_amp_stash", None) or getattr(optimizer, "_groups", None)
    if isinstance(groups, MasteredGroups):
        groups.before_step()
