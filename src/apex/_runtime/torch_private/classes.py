"""The private names needed to change an existing model or optimizer in place. For `apex.optimize`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `model.to` does, with any function. FSDP2 and the recurrent layers keep up with it."""
    model._apply(convert)


def has_foreign_step(optimizer: Any) -> bool:
    """Whether anyone but a scheduler has wrapped this instance's `step`."""
    step = vars(optimizer).get("step")
    is_schedulers = getattr(step, "_wrapped_by_lr_sched", False) and step.__wrapped__ is type(optimizer).step
    return step is not None and not is_schedulers


def change_class(optimizer: Any, kind: type) -> None:
    """A scheduler's wrapper would go on calling the old class's `step`, so it is made anew."""
    optimizer.__class__ = kind
    optimizer._patch_step_function()
    if "step" in vars(optimizer):
        reference, plain = weakref.ref(optimizer), type(optimizer).step

        @functools.wraps(plain)
        def step(*args: Any, **kwargs: Any) -> Any:
            reference()._opt_called = True  # type: ignore[union-attr]
            return plain(reference(), *args, **kwargs)

        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        optimizer.step = step


def running_hooks_itself(step: Any) -> Any:
    """Marks a `step` that calls another, so that PyTorch does not run the hooks around both."""
    step.hooked = True
    return step
