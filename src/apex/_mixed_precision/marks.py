"""Whether an optimizer's next step is to be skipped, kept on the device."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import reports
from apex._mixed_precision.scaler import Scaler

Announce = Callable[[Hashable, float | None], None]  # is told the loss that overflowed and its new scale, if known


class Marks:
    """A 0-dim float32 for each loss: 1 if it has overflowed since the last step. CUDA graphs may hold them."""

    def __init__(self, is_set: bool = False) -> None:
        self._flags: dict[tuple[Scaler, Hashable], Tensor] = {}
        self._is_restored = is_set  # set by a checkpoint, which does not say by which loss
        self._record: Tensor | None = None  # of the last step: its flag, then each loss's, then each one's scale
        self._is_fresh = is_set  # whether any loss has had a say since

    def advance(self, scaler: Scaler, name: Hashable) -> None:
        """Update the scaler, and take its overflow."""
        if (flag := scaler.advance(self._flags.get((scaler, name)))) is not None:
            self._flags[scaler, name], self._is_fresh = flag, True

    def add(self, scaler: Scaler, name: Hashable, overflow: Tensor) -> None:
        """For an overflow that several optimizers take."""
        flag = self._flags.get((scaler, name))
        flag = torch.zeros_like(overflow) if flag is None else flag.to(overflow.device)
        self._flags[scaler, name], self._is_fresh = torch.maximum(flag, overflow, out=flag), True

    def pending(self) -> Tensor | None:
        """None if no dynamic scaler has ever had a say."""
        if self._is_restored:
            return torch.ones((), dtype=torch.float32, device="cpu")
        flags = list(self._flags.values())
        if len(flags) > 1:
            return torch.stack([flag.to(flags[-1].device) for flag in flags]).amax()
        return flags[0] if flags else None

    def counted(self) -> Tensor | None:
        """Whether an overflow that the gradients may still hold has been seen already."""
        return self.pending() if self._is_fresh or self._record is None else self._record[0]

    def read(self) -> Tensor | None:
        """`pending`, for a step. They stay set until that has succeeded, and calls `consume`."""
        overflow = self.pending()
        if self._flags and overflow is not None:
            scales = [scaler.scale_on(flag.device) for (scaler, _), flag in self._flags.items()]
            device = scales[-1].device
            values = [v if v.device == device else v.to(device) for v in (overflow, *self._flags.values(), *scales)]
            if self._record is None or (self._record.numel(), self._record.device) != (len(values), device):
                with torch.inference_mode(False):
                    self._record = torch.empty(len(values), dtype=torch.float32, device=device)
            torch.stack(values, out=self._record)
        return overflow

    def consume(self, announce: Announce) -> None:
        """The message follows when the host has learnt the flags."""
        keys, is_restored = list(self._flags), self._is_restored

        def report(values: list[float]) -> None:
            for (scaler, name), overflowed, scale in zip(keys, values[1:], values[1 + len(keys) :]):
                if overflowed:
                    announce(name, scale)
                    scaler.warn_if_exhausted(scale)
                    return

        self.reset()
        if is_restored:
            announce(None, None)
        elif self._record is not None:
            reports.report_when_known(self._record, report)

    def reset(self, is_set: bool = False) -> None:
        for flag in self._flags.values():
            flag.fill_(is_set)
        self._is_restored = self._is_fresh = is_set

    def __reduce__(self) -> tuple[Any, ...]:
        return Marks, (bool(self.pending()),)
