"""The base of classes that wrap an optimizer, and which optimizers they can take."""

from typing import Any

import torch


class OptimizerWrapper(torch.optim.Optimizer):
    """An `Optimizer`, so that schedulers accept it, whose groups, state and hooks are those of another."""

    _inner_name = "optimizer"  # the attribute that holds it
    # Whatever the inner optimizer can do, `found_inf` set on the wrapper would not reach it.
    _step_supports_amp_scaling = False
    _skips_on_device = False

    def __init__(self, inner: Any) -> None:
        if not hasattr(inner, "param_groups"):
            raise TypeError(f"{type(self).__name__} wraps an optimizer, but was given a {type(inner).__name__}.")
        if getattr(type(self), "_scales_the_loss", False):
            _claim_for_fp16_optimizer(inner)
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


def refuse_sharded(optimizer: Any, user: str, advice: str) -> None:
    """For a `user` that works on `.grad`, where a sharded optimizer leaves nothing, or only this rank's."""
    if getattr(optimizer, "_reduces_gradients", False):
        raise RuntimeError(
            f"{user} cannot take {type(optimizer).__name__}, which keeps its own masters and reduces gradients "
            f"itself. {advice}"
        )


def belongs_to_fp16_optimizer(optimizer: Any) -> bool:
    """Whether it is one, or one has put masters in the place of its parameters."""
    params = {p for group in optimizer.param_groups for p in group["params"]}
    holds_masters = not params.issuperset(getattr(optimizer, "_params_before_masters", ()))
    return holds_masters or getattr(optimizer, "_scales_the_loss", False)


def _claim_for_fp16_optimizer(optimizer: Any) -> None:
    """Refuse an optimizer whose gradients or masters someone else looks after: no update would reach the model."""
    if hasattr(optimizer, "_amp_stash"):
        raise RuntimeError("this optimizer is under amp, which already does FP16_Optimizer's job.")
    refuse_sharded(optimizer, "FP16_Optimizer", "Leave it unwrapped, and scale the loss with torch.amp.GradScaler.")
    if belongs_to_fp16_optimizer(optimizer):
        raise RuntimeError("this optimizer is already an FP16_Optimizer, or inside one. Wrap a new optimizer.")
    optimizer._params_before_masters = [p for group in optimizer.param_groups for p in group["params"]]
