"""The edge towards `torch.amp.GradScaler`: its attributes and private records become a context, and the reverse."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.context import StepContext
from apex._mixed_precision.wrapping import Method, is_unwrapped

Flags = dict[torch.device, Tensor]
FLAGS = "found_inf_per_device"

# For each optimizer that holds its gradients itself: its method that stands in for the scaler's pass over `.grad`.
_unscalers: weakref.WeakKeyDictionary[Any, weakref.WeakMethod[Any]] = weakref.WeakKeyDictionary()
_extended: weakref.WeakSet[type] = weakref.WeakSet()


def completed(
    context: StepContext, optimizer: Any, scaler: Any, find_overflow: Callable[[], Tensor], found: Flags | None = None
) -> StepContext:
    """`context` and what a scaler has handed over: by passing itself to `step`, or by setting two attributes.

    `found` is the result of an `unscale_` that the optimizer knows of, whichever object the scaler was given.
    """
    if scaler is None or not scaler.is_enabled():
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if scale is overflow is None:
            return context
    else:
        scale = None if found else scale_left(scaler, optimizer)
        record = _record(scaler, optimizer)
        if record["stage"].name == "READY" or not record[FLAGS]:
            record[FLAGS] = found or {(flag := find_overflow()).device: flag}
        first, *others = record[FLAGS].values()
        overflow = sum((flag.to(first.device) for flag in others), first)
    return context.scaled(None if scale is None else 1 / scale).skipped_by(overflow)


def scale_left(scaler: Any, optimizer: Any) -> Tensor | None:
    """The scale that the gradients still carry, or None after `unscale_`."""
    records = scaler._per_optimizer_states
    stages = {record["stage"].name for record in records.values()}
    # The scaler knows optimizers by their ids, and makes a record before it calls `step`.
    if id(optimizer) not in records and "UNSCALED" in stages and "READY" not in stages:
        raise RuntimeError(
            f"this {type(optimizer).__name__} cannot tell whether its gradients have been unscaled, since the "
            "GradScaler was given a wrapper of it. Pass the optimizer itself to unscale_ and step."
        )
    return scale_of(scaler) if stage_of(scaler, optimizer) == "READY" else None


def scale_of(scaler: Any) -> Tensor:
    return scaler._check_scale_growth_tracker("unscale_")[0]


def stage_of(scaler: Any, optimizer: Any) -> str:
    """One of READY, UNSCALED and STEPPED."""
    return _record(scaler, optimizer)["stage"].name


def has_passed_over(scaler: Any, optimizer: Any) -> bool:
    """Whether its `unscale_` has come, and found no gradient."""
    record = scaler._per_optimizer_states.get(id(optimizer))
    return record is not None and record["stage"].name == "UNSCALED" and not record[FLAGS]


def unscale_with(unscale: Callable[[Tensor], Flags], scaler: Any, optimizer: Any) -> None:
    """The scaler's `unscale_`, with this function of the factor in the place of its pass over `.grad`."""
    if (stage := stage_of(scaler, optimizer)) != "READY":
        done = "unscaled" if stage == "UNSCALED" else "stepped"
        raise RuntimeError(f"this optimizer has already been {done} since the scaler's last update().")
    note_unscaled(scaler, optimizer, unscale(1 / scale_of(scaler)))


def note_unscaled(scaler: Any, optimizer: Any, found: Flags) -> None:
    record = _record(scaler, optimizer)
    record["stage"], record[FLAGS] = type(record["stage"]).UNSCALED, found


def take_over_unscaling(unscale: Callable[[Tensor], Flags]) -> None:
    """Have GradScalers give their factor to this method of an optimizer, where they would look for its `.grad`.

    PyTorch has no hook for this, so the scaler's class and its subclasses are extended. Other optimizers see no change.
    """
    _unscalers[unscale.__self__] = weakref.WeakMethod(unscale)  # type: ignore[attr-defined]
    for kind in (kinds := [torch.amp.GradScaler]):
        kinds += kind.__subclasses__()
        if "unscale_" in vars(kind) and kind not in _extended:
            _extended.add(kind)
            kind.unscale_ = _handing_over(vars(kind)["unscale_"])  # type: ignore[method-assign]


def obeys_found_inf(optimizer: Any, step: Method) -> bool:
    """Whether it skips by the attribute `found_inf`, as PyTorch's `fused=True` optimizers do."""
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


@contextlib.contextmanager
def found_inf_on(optimizer: Any, overflow: Tensor | None) -> Iterator[None]:
    if overflow is None:
        yield
        return
    optimizer.found_inf, optimizer.grad_scale = overflow, None
    try:
        yield
    finally:
        del optimizer.found_inf, optimizer.grad_scale


def _record(scaler: Any, optimizer: Any) -> dict[str, Any]:
    return scaler._per_optimizer_states[id(optimizer)]


def _handing_over(plain: Method) -> Any:
    @functools.wraps(plain)
    def unscale_(scaler: Any, optimizer: Any) -> None:
        for owner, method in _unscalers.items() if scaler.is_enabled() else ():
            # A wrapper or proxy is another object, but shows the same groups.
            if any(group is owner.param_groups[0] for group in optimizer.param_groups) and (unscale := method()):
                return unscale_with(unscale, scaler, optimizer)
        return plain(scaler, optimizer)

    return unscale_
