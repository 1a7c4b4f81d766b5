"""The loss scaler behind amp and every FP16_Optimizer."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import reports
from apex._ops.loss_scale import update_loss_scale
from apex._ops.multi_tensor import Scalar

LOWEST_SCALE, _HIGHEST_SCALE = 2.0**-24, 2.0**127


class Scaler:
    """A static or "dynamic" loss scale. A dynamic one shrinks at an overflow, and grows after a window without any.

    Its state stays on the device while training runs. Reading it from Python waits for the device.
    """

    _restarts_count = True  # whether growth sets `_unskipped` back to 0

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 65536.0,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float | None = 16777216.0,
    ) -> None:
        scale = parse_loss_scale(loss_scale)
        self.dynamic = scale == "dynamic"
        if self.dynamic:
            scale = min(init_scale, _HIGHEST_SCALE if max_loss_scale is None else max_loss_scale)
            if not (scale > 0 and scale_factor >= 1 and scale_window >= 1):
                raise ValueError(
                    "a dynamic loss scale must start above 0, with a scale_factor and a scale_window of at least 1, "
                    f"but they are {scale}, {scale_factor} and {scale_window}."
                )
        self._scale_factor, self._scale_seq_len = scale_factor, scale_window
        self._min_loss_scale, self._max_loss_scale = min_loss_scale, max_loss_scale
        self._overflow_buf = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._on_host: list[Any] = [float(scale), 0]  # the scale and the clean steps, until `_on_device` takes over
        self._on_device: Tensor | None = None
        self._scale_view: Tensor
        self._revision = 0  # rises whenever the scale may have changed
        self._has_overflow = self._warned = False

    def loss_scale(self) -> float:
        """The scale now, as a Python number."""
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        """Zero `_overflow_buf`."""
        self._has_overflow = False
        self._overflow_buf.zero_()

    # None of these waits for the device.

    def move_to(self, device: torch.device) -> None:
        """Keep the overflow flag on `device`."""
        if self._overflow_buf.device != device:
            self._overflow_buf = _moved(self._overflow_buf, device)

    def current(self, device: torch.device) -> Scalar:
        """The scale now: a number if it is static, or else a 0-dim tensor that later updates leave alone."""
        self.move_to(device)
        return self.scale_on(device).clone() if self.dynamic else self._loss_scale

    def advance(self, mark: Tensor | None = None) -> Tensor | None:
        """Update the scale by `_overflow_buf`. An overflow sets `mark`, a 0-dim float32 that is made if need be.

        Returns that, or None if the scale is static.
        """
        if not self.dynamic:
            self._unskipped += 1
            return None
        self._revision += 1
        lowest = self._min_loss_scale or LOWEST_SCALE
        highest = min(self._max_loss_scale or _HIGHEST_SCALE, _HIGHEST_SCALE)
        if self._on_device is None:
            self.scale_on(self._overflow_buf.device)
        state: Any = self._on_device
        flag = self._overflow_buf if self._overflow_buf.device == state.device else self._overflow_buf.to(state.device)
        if mark is None or mark.device != state.device:
            mark = state.new_zeros(()) if mark is None else mark.to(state.device)
        update_loss_scale(
            state, flag, mark, (self._scale_factor, lowest, highest, self._scale_seq_len, self._restarts_count)
        )
        return mark

    def scale_on(self, device: torch.device) -> Tensor:
        """A view of the dynamic scale itself. Only a move to another device replaces it."""
        state = self._on_device
        if state is None or state.device != device:
            state = torch.tensor(self._on_host, dtype=torch.float32, device="cpu") if state is None else state
            self._on_device = _moved(state, device)
            self._scale_view = self._on_device[0]
        return self._scale_view

    def warn_if_exhausted(self, scale: float) -> None:
        """Warn, once, if `scale` is the lowest that there is."""
        if scale <= LOWEST_SCALE and not self._warned:
            self._warned = True
            warnings.warn(
                f"the loss scale has fallen to its floor of {scale:.3g} and gradients still overflow, so the loss "
                "itself is not finite and every step is being skipped. Look for inf or NaN in the data or the model.",
                RuntimeWarning,
                stacklevel=2,
            )

    # The state, under the names that callers read and assign.

    @property
    def _loss_scale(self) -> float:
        return self._read(0)

    @_loss_scale.setter
    def _loss_scale(self, scale: float) -> None:
        self._write(0, float(scale))
        self._revision += 1

    @property
    def _unskipped(self) -> int:
        return int(self._read(1))

    @_unskipped.setter
    def _unskipped(self, count: int) -> None:
        self._write(1, int(count))

    def _read(self, index: int) -> Any:
        if self._on_device is None:
            return self._on_host[index]
        reports.deliver()
        if self.dynamic:
            return self._on_device[index].item()
        self._on_host, self._on_device = self._on_device.tolist(), None  # a caller has made it static
        return self._on_host[index]

    def _write(self, index: int, value: float) -> None:
        self._on_host[index] = value
        if self._on_device is not None:
            self._on_device[index].fill_(value)

    def __getstate__(self) -> dict[str, Any]:
        """The attributes that NVIDIA Apex's class has, so that either reads the other's pickles."""
        rule = ("_scale_seq_len", "_scale_factor", "_min_loss_scale", "_max_loss_scale", "_restarts_count")
        state = {name: getattr(self, name) for name in ("dynamic", "_loss_scale", "_unskipped", "_has_overflow", *rule)}
        return {**state, "_overflow_buf": self._overflow_buf.to("cpu", copy=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Scaler.__init__(self, 1.0)
        for name, value in state.items():
            setattr(self, name, value)

    def load(self, other: "Scaler") -> None:
        """Take over its rule and its state, in place."""
        for name, value in other.__getstate__().items():
            if name != "_overflow_buf":
                setattr(self, name, value)


def parse_loss_scale(value: Any) -> float | str:
    if isinstance(value, str) and value == "dynamic":
        return value
    try:
        scale = float(value)
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ValueError(f"loss_scale is {value!r}, but it must be 'dynamic' or a positive number.")
    return scale


def scaled(loss: Tensor, scale: Scalar) -> Tensor:
    return loss.float() * (scale.to(loss.device) if isinstance(scale, Tensor) else scale)


def inverse_of(scale: Scalar) -> Scalar:
    return scale.reciprocal() if isinstance(scale, Tensor) else 1 / scale  # `1 / tensor` takes two launches


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. From the CPU it is filled number by number, as a copy would wait for the device."""
    if not tensor.is_cpu:
        return tensor.to(device)
    moved = torch.empty_like(tensor, device=device)
    for element, value in zip(moved.view(-1), tensor.view(-1).tolist()):
        element.fill_(value)
    return moved
