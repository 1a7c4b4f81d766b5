"""Puts an optimizer under amp. It keeps its identity and class; some methods are wrapped on the instance."""

import types
from collections.abc import Hashable
from typing import Any

from apex._mixed_precision.accumulation import Accumulator
from apex._mixed_precision.accumulation import Block as Block  # pickles of format 1 name it here
from apex._mixed_precision.checkpoints import MASTERS, SKIP, check_saved, split_masters, without
from apex._mixed_precision.claims import belongs_to_fp16_optimizer, refuse_sharded
from apex._mixed_precision.context import StepContext
from apex._mixed_precision.groups import Family
from apex._mixed_precision.step import evaluated, guarded_step, step_with_closure, takes_context
from apex._mixed_precision.wrapping import Method, split_closure, wrap_method
from apex._runtime import gate
from apex.amp import _casts
from apex.amp._amp_state import maybe_print
from apex.parallel.LARC import LARC


class Stash(Accumulator):
    """`optimizer._amp_stash`."""

    lazy_init_called = True  # masters exist from the start

    @property
    def already_patched(self) -> bool:
        """Apex's name for: the next step will be skipped."""
        return bool(self.marks.pending())

    @already_patched.setter
    def already_patched(self, is_marked: bool) -> None:
        if not is_marked:
            self.marks.reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copied or unpickled optimizer is under amp too."""
        super().__setstate__(state)
        _wrap_methods(self.optimizer)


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
        if (masters := group.get(MASTERS)) is not None:  # loaded before `initialize`
            check_saved(group["params"], masters)


def attach(optimizer: Any, use_masters: bool, family: Family | None = None) -> Stash:
    stash = Stash(optimizer, use_masters, family)
    stash.adopt()
    groups = optimizer.param_groups
    if any(MASTERS in group or SKIP in group for group in groups):  # loaded before `initialize`
        _restore(stash, [group.pop(MASTERS, None) or [None] * len(group["params"]) for group in groups])
    optimizer._amp_stash = stash
    _wrap_methods(optimizer)
    return stash


def _wrap_methods(optimizer: Any) -> None:
    for name, handler in _HANDLERS.items():
        wrap_method(optimizer, name, handler)
    for name, function in _ADDITIONS.items():
        setattr(optimizer, name, types.MethodType(function, optimizer))


@gate.never_compiled
def _step(optimizer: Any, plain: Method, /, *args: Any, **kwargs: Any) -> Any:
    optimizer._opt_called = True  # for schedulers, a skipped step counts
    stash, (closure, arguments_with) = optimizer._amp_stash, split_closure(args, kwargs)
    if closure is None or takes_context(optimizer, plain):
        if closure is not None:
            loss, (args, kwargs) = evaluated(closure), arguments_with(None)
        stash.before_step()
        with _casts.casts(False):
            result = guarded_step(
                optimizer, plain, StepContext(None, stash.marks.read(), stash.masters), *args, **kwargs
            )
        stash.marks.consume(_announce)
        stash.after_step()
        return result if closure is None else loss

    def overflowed() -> bool:
        stash.before_step()
        if found := bool(stash.marks.read()):
            stash.marks.consume(_announce)
        return found

    def step(evaluate: Method) -> Any:
        args, kwargs = arguments_with(evaluate)
        with _casts.casts(False):
            return plain(*args, **kwargs)

    result = None
    if not overflowed():
        with_casts = _casts.casts(True)(closure)
        result = step_with_closure(optimizer, step, stash.masters, with_casts, overflowed, stash.discard, may_skip=True)
    stash.after_step()
    return result


def _announce(loss_id: Hashable, scale: float | None) -> None:
    skipping = f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scale}"
    maybe_print("Gradient overflow, skipping update" if loss_id is None else skipping)


def _zero_grad(optimizer: Any, plain: Method, /, *args: Any, **kwargs: Any) -> None:
    plain(*args, **kwargs)
    optimizer._amp_stash.forget(to_none=not any(value is False for value in (*args, *kwargs.values())))


def _add_param_group(optimizer: Any, plain: Method, /, param_group: dict[str, Any]) -> None:
    optimizer._amp_stash.check_new(param_group)
    plain(param_group)
    optimizer._amp_stash.adopt()


def _state_dict(optimizer: Any, plain: Method, /, *args: Any, **kwargs: Any) -> Any:
    stash = optimizer._amp_stash
    stash.adopt()
    saved = plain(*args, **kwargs)
    for number, (group, own) in enumerate(zip(saved.get("param_groups", ()), optimizer.param_groups)):
        pairs = zip(own["params"], stash.masters.models_of(own["params"]))
        masters = [None if model is None else stash.masters.value_of(p) for p, model in pairs]
        if group is not own and any(master is not None for master in masters):
            group[MASTERS] = masters
        if group is not own and number == 0 and stash.already_patched:
            group[SKIP] = True
    return saved


def _load_state_dict(optimizer: Any, plain: Method, /, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    stash, groups = optimizer._amp_stash, optimizer.param_groups
    stash.adopt()
    masters: list[list[Any]] = [[None] * len(group["params"]) for group in groups]
    if stash.masters.models and "param_groups" in state_dict:
        state_dict, masters = split_masters(state_dict, groups)
    stash.masters.move_to_models()  # the state goes where its parameter is
    result = plain(state_dict, *args, **kwargs)
    for group in optimizer.param_groups:
        group.pop(MASTERS, None)  # it would be saved again, stale
    _restore(stash, masters)
    return result


def _restore(stash: Stash, masters: list[list[Any]]) -> None:
    """What a checkpoint holds beyond the optimizer's own state, which has been loaded."""
    groups = stash.optimizer.param_groups
    value_of = {p: value for group, values in zip(groups, masters) for p, value in zip(group["params"], values)}
    stash.masters.load(list(map(value_of.get, stash.masters.masters)))
    skips = any([group.pop(SKIP, False) for group in groups])  # noqa: C419 (every group loses the key)
    if stash.already_patched and not skips:  # nothing would keep these gradients from the weights any more
        stash.discard()
    stash.marks.reset(skips)


def _getstate(optimizer: Any, plain: Method) -> dict[str, Any]:
    return {**without(plain(), *_HANDLERS, *_ADDITIONS), "_amp_stash": optimizer._amp_stash}


def _lazy_init(optimizer: Any) -> None:
    optimizer._amp_stash.adopt()
    optimizer._amp_stash.masters.follow_model(closely=True)


def _master_params_to_model_params(optimizer: Any) -> None:
    optimizer._amp_stash.masters.copy_to_model()


_HANDLERS: dict[str, Method] = {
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
