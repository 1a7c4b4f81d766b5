"""Warns, once, when rounding to 16 bits is swallowing most of the updates."""

import bisect
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import reports
from apex._ops.multi_tensor import Scalar, TensorLists
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.precision import HALF_DTYPES, autocast_off
from apex._runtime.torch_private import is_plain_eager

_TENSORS, _ELEMENTS = 16, 1024  # of a sample, and of each tensor in it
_LONGEST_PAUSE = 256  # steps between samples. It begins at 1, and doubles
_TOLERATED_SHARE = 0.5


class LostUpdates:
    """Now and then, counts the weights in a sample that had a gradient and did not move. It never waits for a GPU."""

    def __init__(self, name: str, fix: str) -> None:
        self._name, self._fix = name, fix
        self._steps, self._has_warned = 0, False
        self._sample: Any = None  # taken before the last step
        self._last_rate = -1.0

    def is_due(self) -> bool:
        """Call before a step has changed anything. Also reports on the last one."""
        if self._sample is not None:
            sample, self._sample = self._sample, None
            self._compare(*sample)
        reports.deliver(wait=False)
        step = self._steps + 1
        return not self._has_warned and (step & (step - 1) == 0 or step % _LONGEST_PAUSE == 0)

    def sample(
        self, updates: Sequence[tuple[TensorLists, Scalar]], kept: Sequence[torch.dtype], skip: Tensor | None
    ) -> Any:
        """Of lists that start with gradients and weights, each with its rate. The `kept` dtypes lose nothing.

        Tensors are drawn by their sizes, so the share is that of all elements.
        """
        dtypes = set(HALF_DTYPES).difference(kept)
        sources = [
            (weights, grad, rate)
            for lists, rate in updates
            if lists.dtypes(1) & dtypes
            for grad, weights in zip(*lists.columns[:2])
            if weights.dtype in dtypes and type(weights) in PLAIN_TYPES and not weights.is_meta
        ]
        ends = list(itertools.accumulate(weights.numel() for weights, _, _ in sources))
        if not (ends and ends[-1] and is_plain_eager()):
            return None
        drawn = [sources[bisect.bisect(ends, ends[-1] * (2 * i + 1) // (2 * _TENSORS))] for i in range(_TENSORS)]
        drawn = [
            source for source in drawn if source[0].device == drawn[0][0].device and source[0].shape == source[1].shape
        ]
        if not drawn:
            return None
        corners = [_corner(weights) for weights, _, _ in drawn]
        device, rate = corners[0].device, drawn[0][2]
        is_moving = _joined([(_corner(grad) != 0) & _on(device, lr != 0) for _, grad, lr in drawn])
        if skip is not None:
            is_moving &= (skip == 0).reshape(()).to(device)
        return corners, _joined(corners), is_moving, torch.zeros((), device=device) + _on(device, rate)

    def note_step(self, sample: Any) -> None:
        self._steps, self._sample = self._steps + 1, sample

    def _compare(self, corners: list[Tensor], before: Tensor, is_moving: Tensor, rate: Tensor) -> None:
        lost = (_joined(corners) == before) & is_moving
        reports.report_when_known(torch.stack([lost.sum(), is_moving.sum(), rate]), self._report)

    def _report(self, values: list[float]) -> None:
        lost, moving, rate = values
        is_warming_up, self._last_rate = rate > self._last_rate, rate
        if lost > _TOLERATED_SHARE * moving and not (is_warming_up or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"{self._name} is losing {lost / moving:.0%} of its updates, which are too small to change 16-bit "
                f"weights. {self._fix}",
                RuntimeWarning,
                stacklevel=2,
            )


def _corner(tensor: Tensor) -> Tensor:
    side = round(_ELEMENTS ** (1 / max(tensor.dim(), 1)))
    return tensor.detach()[(slice(side),) * tensor.dim()]


def _joined(tensors: list[Tensor]) -> Tensor:
    with autocast_off(tensors[0]):
        return torch.cat([tensor.flatten() for tensor in tensors])


def _on(device: torch.device, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.reshape(()).to(device)
