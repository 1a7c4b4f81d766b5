"""The loss scaler, with the methods that callers use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.scaler import LOWEST_SCALE as LOWEST_SCALE
from apex._mixed_precision.scaler import Scaler
from apex._ops import scaling


class LossScaler(Scaler):
    """A static or "dynamic" loss scale. A dynamic one shrinks at an overflow, and grows after a window without any.

    Its state stays on the device while training runs. Reading it from Python waits for the device.
    """

    cur_scale = Scaler._loss_scale

    def unscale(
        self,
        model_grads: Sequence[Tensor | None],
        master_grads: Sequence[Tensor],
        unused_scale: Any,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """master_grads ← model_grads / scale. Sets `_overflow_buf` if a gradient is not finite."""
        if len(model_grads) != len(master_grads):
            raise RuntimeError(f"there are {len(model_grads)} model gradients for {len(master_grads)} masters' ones.")
        pairs = [(source, target) for source, target in zip(model_grads, master_grads) if source is not None]
        if pairs:
            sources, targets = zip(*pairs)
            scale = self.current(sources[0].device)
            inverse = 1 / (scale if scale_override is None else scale_override)
            scaling.scale(sources, targets, inverse, self._overflow_buf)

    def update_scale(self) -> bool:
        """Update the scale by `_overflow_buf`, and return whether the step should be skipped."""
        overflow = self.advance()
        self._has_overflow = overflow is not None and bool(overflow.item())
        if self._has_overflow:
            self.warn_if_exhausted(self._loss_scale)
        return self._has_overflow


torch.serialization.add_safe_globals([LossScaler])
