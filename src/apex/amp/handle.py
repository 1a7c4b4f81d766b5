"""`scale_loss` and `disable_casts`, and the handles of the 2018 API."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from apex.amp import _casts
from apex.amp._amp_state import _amp_state
from apex.amp._autograd_casts import patch_pytorch
from apex.amp._blocks import scaled_block
from apex.amp._functions import wrap_registered
from apex.amp._stash import innermost
from apex.amp.opt import OptimWrapper, stash_of
from apex.amp.scaler import LossScaler


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yields `loss.float()` times the loss scale; call `backward` on that inside the block.

    On leaving, the gradients of `optimizers` are unscaled, so they can be clipped. If any overflowed, the scale drops
    and the optimizers skip their next step. `delay_unscale` leaves all that to a later block, and
    `delay_overflow_check` leaves the second half to the caller. `model` is ignored.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("amp.scale_loss was called before amp.initialize.")
    if not _amp_state.opt_properties.enabled:
        yield loss
        return
    scalers = _amp_state.loss_scalers
    if not -len(scalers) <= loss_id < len(scalers):
        raise IndexError(f"loss_id is {loss_id}, but amp.initialize was given num_losses={len(scalers)}.")
    stashes = []
    for optimizer in optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]:
        if (stash := getattr(innermost(optimizer), "_amp_stash", None)) is None:
            raise RuntimeError(f"this {type(optimizer).__name__} was not passed to amp.initialize.")
        if stash not in stashes:
            stashes.append(stash)
    with scaled_block(loss, stashes, scalers[loss_id], loss_id, delay_unscale, delay_overflow_check) as scaled:
        yield scaled


def disable_casts() -> Any:
    """A context, or decorator, in which O1 casts nothing. What is computed there in float32 has a float32 backward."""
    return _casts.casts(False)


def start_casts(device_type: str) -> None:
    """Turn O1 on for this kind of device: wholly or, after an error, not at all."""
    _casts.turn_on(device_type)
    try:
        patch_pytorch(device_type, _casts.O1.undo)
        wrap_registered(_casts.O1.undo)
    except BaseException:
        _casts.turn_off()
        raise


class NoOpHandle:
    """The handle of a disabled amp: everything passes through."""

    has_cache = False
    verbose = False

    def is_active(self) -> bool:
        """False."""
        return False

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> OptimWrapper:
        """A proxy for `optimizer` with a loss scaler for each of the `num_loss` losses of a step."""
        return OptimWrapper(optimizer, self, num_loss)

    def scale_loss(self, loss: Tensor, optimizer: Any) -> contextlib.AbstractContextManager[Tensor]:
        """A block that gives the loss as it is."""
        return contextlib.nullcontext(loss)

    def _disable_casts(self) -> Any:
        return disable_casts()

    def _clear_cache(self) -> None:
        """Has nothing to clear: no 16-bit copy of a weight is ever kept."""

    def _deactivate(self) -> None:
        """Has no casts to end."""


class AmpHandle(NoOpHandle):
    """What `amp.init` returns. `enable_caching` and `verbose` are hints without effect."""

    def __init__(self, loss_scale: float | str = "dynamic", enable_caching: bool = True, verbose: bool = False) -> None:
        self.has_cache, self.verbose = enable_caching, verbose
        self._default_scaler = LossScaler(loss_scale)
        self._is_active = True

    def is_active(self) -> bool:
        """Whether this handle casts and scales."""
        return self._is_active

    def scale_loss(self, loss: Tensor, optimizer: Any) -> contextlib.AbstractContextManager[Tensor]:
        """`amp.scale_loss` on this handle's own scaler, for any optimizer."""
        if not self._is_active:
            return super().scale_loss(loss, optimizer)
        return scaled_block(loss, [stash_of(optimizer)], self._default_scaler, None)

    def _deactivate(self) -> None:
        """End O1."""
        self._is_active = False
        if getattr(_amp_state, "handle", self) is self:
            _casts.turn_off()
