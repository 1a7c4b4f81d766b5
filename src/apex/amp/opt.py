"""The optimizer proxy of the 2018 API."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from apex._mixed_precision.wrapping import OptimizerWrapper
from apex.amp._blocks import scaled_block
from apex.amp._stash import Stash, attach, check_attachable, innermost
from apex.amp.scaler import LossScaler


class OptimWrapper(OptimizerWrapper):
    """Gives the k-th loss since the last step the k-th dynamic scaler. A step is skipped if any of them overflowed."""

    _inner_name = "_optimizer"

    def __init__(self, optimizer: Any, amp_handle: Any, num_loss: int) -> None:
        super().__init__(optimizer)
        self._amp_handle, self._losses_seen = amp_handle, 0
        self._loss_scaler = [LossScaler("dynamic") for _ in range(num_loss)]

    def scale_loss(self, loss: Tensor) -> contextlib.AbstractContextManager[Tensor]:
        """`amp.scale_loss`, on the scaler whose turn it is."""
        if not self._amp_handle.is_active():
            return contextlib.nullcontext(loss)
        if self._losses_seen == len(self._loss_scaler):
            raise RuntimeError(
                f"this is loss {self._losses_seen + 1} of the step, but num_loss is {self._losses_seen}."
            )
        self._losses_seen += 1
        return scaled_block(loss, [stash_of(self)], self._loss_scaler[self._losses_seen - 1], None)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the inner optimizer, and start counting its losses anew."""

        def evaluate() -> Any:
            self._losses_seen = 0
            return None if closure is None else closure()

        try:
            return self._inner.step() if closure is None else self._inner.step(evaluate)
        finally:
            self._losses_seen = 0


def stash_of(optimizer: Any) -> Stash:
    """The 2018 API has no `initialize`, so an optimizer comes under amp when it is first seen."""
    optimizer = innermost(optimizer._inner if isinstance(optimizer, OptimWrapper) else optimizer)
    if (stash := getattr(optimizer, "_amp_stash", None)) is not None:
        return stash
    check_attachable(optimizer)
    return attach(optimizer, use_masters=False)
