"""Puts an optimizer under amp. It keeps its identity and class; some methods are wrapped on the instance."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._master_weights import CHECKPOINT_KEY, check_saved
from apex._ops import gate
from apex._optimizer_wrapper import belongs_to_fp16_optimizer, refuse_sharded
from apex.amp import _gradients, _reports
from apex.amp._amp_state import maybe_print
from apex.amp._blocks import close_block
from apex.amp._casts import casts
from apex.amp._guarded_step import evaluate_until_finite, guarded_step, is_unwrapped
from apex.amp._stash import Stash
from apex.parallel.LARC import LARC

Method = Callable[..., Any]


def innermost(optimizer: Any) -> Any:
    """amp works on what LARC wraps, so that LARC sees masters and unscaled gradients."""
    return innermost(optimizer.optim) if isinstance(optimizer, LARC) else optimizer


def check_attachable(optimizer: Any) -> None:
    """Raise what `attach` would run into, or what would afterwards train wrongly."""
    if belongs_to_fp16_optimizer(optimizer):
        raise RuntimeError("an FP16_Optimizer does amp's job itself. Give amp an optimizer that was never wrapped.")
    advice = "Give amp the model alone, then make the optimizer, and scale the loss with torch.amp.GradScaler."
    refuse_sharded(optimizer, "amp", advice)
    for group in optimizer.param_groups:
        if (masters := group.get(CHECKPOINT_KEY)) is not None:  # loaded before `initialize`
            check_saved(group["params"], masters)


def attach(optimizer: Any, use_masters: bool) -> Stash:
    stash = optimizer._amp_stash = Stash(optimizer, use_masters)
    stash.adopt()
    if any(CHECKPOINT_KEY in group for group in optimizer.param_groups):  # loaded before `initialize`
        _load_masters(stash, [group.pop(CHECKPOINT_KEY, None) for group in optimizer.param_groups])
    patch_methods(optimizer)
    return stash


def patch_methods(optimizer: Any) -> None:
    for name, replacement in _WRAPPERS.items():
        setattr(optimizer, name, _wrapped(optimizer, getattr(optimizer, name), replacement))
    for name, function in _ADDITIONS.items():
        setattr(optimizer, name, types.MethodType(function, optimizer))


def _wrapped(optimizer: Any, plain: Method, replacement: Method) -> Method:
    """A bound method with the attributes of `plain`, since schedulers read `__func__` and their own marker."""

    @functools.wraps(getattr(plain, "__func__", plain))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(self._amp_stash, plain, *args, **kwargs)

    return types.MethodType(method, optimizer)


class _Overflowed(Exception):
    """Leaves an optimizer's step from inside the closure, before anything has moved."""


@gate.never_compiled
def _step(stash: Stash, plain: Method, *args: Any, **kwargs: Any) -> Any:
    optimizer = stash.optimizer
    optimizer._opt_called = True  # for schedulers, a skipped step counts
    stash.prepare()
    stash.masters.before_step()
    if args and (args[0] is None or callable(args[0])):
        closure, rest = args[0], args[1:]
        args = (None, *rest) if rest else ()
    else:
        closure = kwargs.pop("closure", None)
    if closure is None:
        result = _step_unless_marked(stash, plain, args, kwargs)
    elif is_unwrapped(optimizer, plain) and getattr(optimizer, "_skips_on_device", False):
        with torch.enable_grad():
            result = closure()
        _step_unless_marked(stash, plain, args, kwargs)
    else:
        result = _step_with_closure(stash, plain, closure, args[1:], kwargs)
    for master in stash.owners:
        master.grad = None
    return result


def _step_unless_marked(stash: Stash, plain: Method, args: Any, kwargs: Any) -> Any:
    overflow = _take_overflow(stash)
    with casts(False):
        return guarded_step(stash.optimizer, plain, overflow, stash.masters, *args, **kwargs)


def _step_with_closure(stash: Stash, plain: Method, closure: Method, args: Any, kwargs: Any) -> Any:
    """An overflow in the first evaluation skips the step. After that the optimizer is under way, so it is repeated."""
    if _take_overflow(stash):
        return None
    losses: list[Any] = []

    def evaluate() -> Any:
        with casts(True):
            if losses:
                stash.masters.copy_to_model()
                return evaluate_until_finite(closure, lambda: bool(_take_overflow(stash)))
            losses.append(closure())
        if _take_overflow(stash):
            raise _Overflowed
        return losses[0]

    try:
        with casts(False):
            return guarded_step(stash.optimizer, plain, None, stash.masters, evaluate, *args, **kwargs)
    except _Overflowed:
        return losses[0]


def _take_overflow(stash: Stash) -> Tensor | None:
    """Clear the marks and return their flag. The message follows when the host has learnt it."""
    if stash.open_block is not None:  # the last block delayed its unscaling
        close_block(stash.open_block, [stash])
    overflow, marks = stash.overflow(), stash.marks
    stash.marks, stash.last_overflow = {}, overflow
    if overflow is None:
        return None
    keys = list(marks)

    def report(values: list[float]) -> None:
        for (scaler, name), overflowed, scale in zip(keys, values, values[len(keys) :]):
            if overflowed:
                skipping = f"Skipping step, loss scaler {name} reducing loss scale to {scale}"
                maybe_print("Gradient overflow, skipping update" if name is None else f"Gradient overflow.  {skipping}")
                scaler.warn_if_exhausted(scale)
                return

    scales = [scaler._state(flag.device)[0] for (scaler, _), flag in marks.items()]
    _reports.report_when_known([*marks.values(), *scales], report)
    return overflow


def _zero_grad(stash: Stash, plain: Method, *args: Any, **kwargs: Any) -> None:
    plain(*args, **kwargs)
    if not stash.lazy_init_called:
        stash.lazy_init()
    stash.forget_gradients()
    _gradients.clear(stash.models, to_none=not any(value is False for value in (*args, *kwargs.values())))


def _add_param_group(stash: Stash, plain: Method, param_group: dict[str, Any]) -> None:
    stash.check_new(param_group)
    plain(param_group)
    stash.lazy_init()


def _state_dict(stash: Stash, plain: Method, *args: Any, **kwargs: Any) -> Any:
    stash.adopt()
    stash.masters.follow_model()
    saved = plain(*args, **kwargs)
    for group, own in zip(saved.get("param_groups", ()), stash.optimizer.param_groups):
        masters = [p.detach() if p in stash.masters.model_of else None for p in own["params"]]
        if group is not own and any(master is not None for master in masters):
            group[CHECKPOINT_KEY] = masters
    return saved


def _load_state_dict(stash: Stash, plain: Method, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    stash.adopt()
    groups = state_dict.get("param_groups")
    if not stash.owners or groups is None:
        result = plain(state_dict, *args, **kwargs)
        for group in stash.optimizer.param_groups:
            group.pop(CHECKPOINT_KEY, None)  # it would be saved again, stale
        return result
    saved = [group.get(CHECKPOINT_KEY) for group in groups]
    for own, masters in zip(stash.optimizer.param_groups, saved):
        if masters is not None:
            check_saved(own["params"], masters)
    bare = [{key: value for key, value in group.items() if key != CHECKPOINT_KEY} for group in groups]
    result = plain({**state_dict, "param_groups": bare}, *args, **kwargs)
    _load_masters(stash, saved)
    return result


def _load_masters(stash: Stash, saved: list[Any]) -> None:
    groups = stash.optimizer.param_groups
    values = [value for group, found in zip(groups, saved) for value in found or [None] * len(group["params"])]
    stash.masters.load([p for group in groups for p in group["params"]], values)


def _getstate(stash: Stash, plain: Method) -> dict[str, Any]:
    patched = {*_WRAPPERS, *_ADDITIONS}
    return {**{name: value for name, value in plain().items() if name not in patched}, "_amp_stash": stash}


def _lazy_init(optimizer: Any) -> None:
    optimizer._amp_stash.lazy_init()


def _master_params_to_model_params(optimizer: Any) -> None:
    optimizer._amp_stash.masters.copy_to_model()


_WRAPPERS: dict[str, Method] = {
    "step": _step,
    "zero_grad": _zero_grad,
    "add_param_group": _add_param_group,
    "state_dict": _state_dict,
    "load_state_dict": _load_state_dict,
    "__getstate__": _getstate,
}
_ADDITIONS: dict[str, Method] = {
    "_amp_lazy_init": _lazy_init,
    "_lazy_init_maybe_master_weights": _lazy_init,
    "_master_params_to_model_params": _master_params_to_model_params,
}
