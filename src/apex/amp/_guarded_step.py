"""An optimizer's step, made conditional on an overflow flag, and followed by the copy from masters to model."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._master_weights import MasterWeights
from apex._ops import gate
from apex._ops.torch_private import has_step_post_hooks

_MOST_EVALUATIONS = 200  # more than it takes to halve any float32 scale down to its floor


def guarded_step(
    optimizer: Any,
    step: Callable[..., Any],
    overflow: Tensor | None,
    masters: MasterWeights | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `step`, unless `overflow` is non-zero. The host reads the flag only if the optimizer cannot obey it."""
    is_ours = is_unwrapped(optimizer, step) and getattr(optimizer, "_skips_on_device", False)
    if overflow is not None and (gate.is_free_to_read(overflow) or not (is_ours or _obeys_found_inf(optimizer, step))):
        if overflow.item():
            return None
        overflow = None
    if masters is not None and not masters.models:
        masters = None
    # A hook may change the masters after the update, and arguments may name other outputs.
    copies_itself = is_ours and masters is not None and not (args or kwargs or has_step_post_hooks(optimizer))
    lent: dict[str, Any] = {} if overflow is None else {"found_inf": overflow, "grad_scale": None}
    if copies_itself:
        lent["_model_copies"] = masters
    vars(optimizer).update(lent)
    try:
        return step(*args, **kwargs)
    finally:
        for name in lent:
            del vars(optimizer)[name]
        if masters is not None:
            (masters.note_copied if copies_itself else masters.copy_to_model)()


def is_unwrapped(optimizer: Any, step: Any) -> bool:
    """Whether `step` is the class's own, as opposed to someone's wrapper that may do more. A scheduler's does not."""
    function = step.__wrapped__ if getattr(step, "_wrapped_by_lr_sched", False) else getattr(step, "__func__", None)
    return function is type(optimizer).step


def evaluate_until_finite(closure: Callable[[], Any], overflowed: Callable[[], bool]) -> Any:
    """Call `closure` again, at the scale that its overflow has reduced, until it has none."""
    for _ in range(_MOST_EVALUATIONS):
        loss = closure()
        if not overflowed():
            return loss
    raise RuntimeError(
        f"the closure's gradients overflowed {_MOST_EVALUATIONS} times in a row, even at the lowest loss scale. "
        "The loss itself is not finite, or the closure does not clear the gradients."
    )


def _obeys_found_inf(optimizer: Any, step: Any) -> bool:
    """PyTorch's protocol, as its `fused=True` optimizers follow it."""
    if not getattr(optimizer, "_step_supports_amp_scaling", False) or not is_unwrapped(optimizer, step):
        return False
    groups = optimizer.param_groups
    if not all(group.get("fused", True) for group in groups):
        return False
    if isinstance(optimizer, torch.optim.SGD):  # a skipped first step would leave its momentum uninitialised
        moving = (p for group in groups if group["momentum"] for p in group["params"] if p.grad is not None)
        return all(optimizer.state.get(p, {}).get("momentum_buffer") is not None for p in moving)
    is_pytorchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return is_pytorchs or "grad_scaler" not in inspect.signature(type(optimizer).step).parameters
