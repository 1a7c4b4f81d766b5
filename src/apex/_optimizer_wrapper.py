"""The base of classes that wrap an optimizer."""

from typing import Any

import torch


class OptimizerWrapper(torch.optim.Optimizer):
    """An `Optimizer`, so that schedulers accept it, whose groups, state and hooks are those of another."""

    _inner_name = "optimizer"
    # Whatever the inner optimizer can do, `found_inf` set on the wrapper would not reach it.
    _step_supports_amp_scaling = False
    _skips_on_device = False

    def __init__(self, inner: Any) -> None:
        setattr(self, self._inner_name, inner)

    @property
    def _inner(self) -> Any:
        return self.__dict__[self._inner_name]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._inner.param_groups = groups

    @property
    def state(self) -> Any:
        return self._inner.state

    @state.setter
    def state(self, state: Any) -> None:
        self._inner.state = state

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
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
