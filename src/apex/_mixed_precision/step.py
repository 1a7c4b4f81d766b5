"""The step of any optimizer, made conditional on an overflow flag and followed by the copy from masters to model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import grad_scaler
from apex._mixed_precision.context import StepContext
from apex._mixed_precision.masters import Masters
from apex._mixed_precision.wrapping import Method, is_unwrapped
from apex._ops import scaling
from apex._ops.multi_tensor import TensorLists
from apex._runtime import gate
from apex._runtime.torch_private import has_step_post_hooks, versions

_MOST_EVALUATIONS = 200  # more than it takes to halve any float32 scale down to its floor


def takes_context(optimizer: Any, step: Method) -> bool:
    """Whether `step` is one of ours. Nothing is known of a subclass's own, or of a wrapper that may do more."""
    return is_unwrapped(optimizer, step) and _names_context(type(optimizer).step)


def guarded_step(optimizer: Any, step: Method, context: StepContext, /, *args: Any, **kwargs: Any) -> Any:
    """Call `step`, unless it has overflowed. The host reads the flag only if the optimizer cannot obey it.

    Gradients must be unscaled already, unless `step` takes a context.
    """
    overflow, masters, is_ours = context.overflow, context.masters, takes_context(optimizer, step)
    if overflow is not None and (
        gate.is_free_to_read(overflow) or not (is_ours or grad_scaler.obeys_found_inf(optimizer, step))
    ):
        if overflow.item():
            return None
        overflow = None
    if is_ours:
        result = step(*args, **kwargs, context=StepContext(context.inverse_scale, overflow, masters))
        if masters is not None and has_step_post_hooks(optimizer):  # which may have written either side
            masters.settle()
            masters.copy_to_model()
        return result
    try:
        with grad_scaler.found_inf_on(optimizer, overflow):
            return step(*args, **kwargs)
    finally:
        if masters is not None and masters.models:
            masters.copy_to_model()


class _Skipped(Exception):
    """Leaves an optimizer's step from inside the closure, before anything has moved."""


def step_with_closure(
    optimizer: Any,
    step: Method,
    masters: Masters,
    closure: Callable[[], Any],
    overflowed: Callable[[], bool],
    discard: Callable[[], None],
    may_skip: bool,
) -> Any:
    """`step(closure)`, where each evaluation sees the weights that the optimizer has written.

    One that has `overflowed` is `discard`ed and repeated, at the reduced scale. With `may_skip`, the step is given up
    instead if it is the first, and the optimizer has not moved yet.
    """
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    versions_before = versions(weights)
    losses: list[Any] = []
    # Others may write the weights before they evaluate, and through `.data`. Then only the values show it.
    is_pytorchs = type(optimizer).step.__module__.startswith("torch.optim.")
    norms_before = _norms(weights) if may_skip and not is_pytorchs else None

    def evaluate() -> Any:
        has_moved = bool(losses) or versions(weights) != versions_before
        if has_moved:
            masters.copy_to_model()
        elif not is_pytorchs:  # it may have written through `.data`. If not, graphs that used the model stay valid
            scaling.scale(masters.masters, masters.models, 1.0)
        for _ in range(_MOST_EVALUATIONS):
            losses[:] = [closure()]
            if not overflowed():
                return losses[0]
            if may_skip and not has_moved and (norms_before is None or torch.equal(_norms(weights), norms_before)):
                raise _Skipped
            discard()
        raise RuntimeError(
            f"the closure's gradients overflowed {_MOST_EVALUATIONS} times in a row, even at the lowest loss scale. "
            "The loss itself is not finite."
        )

    try:
        return guarded_step(optimizer, lambda: step(evaluate), StepContext(masters=masters))
    except _Skipped:
        return losses[0]


def evaluated(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _norms(weights: list[Tensor]) -> Tensor:
    real = [p for p in weights if p.is_floating_point() and p.layout is torch.strided]
    return scaling.norms(TensorLists([real]), each=True).each.nan_to_num()


@functools.cache
def _names_context(step: Any) -> bool:
    """By where the code is, since `functools.wraps` lends our name and signature to others' functions."""
    if not getattr(step, "__globals__", {}).get("__name__", "").startswith("apex."):
        return False
    return (
        _names_context(step.__wrapped__) if hasattr(step, "__wrapped__") else "context" in (step.__kwdefaults__ or ())
    )
