"""Automatic mixed precision: `initialize` once, then `scale_loss` around every backward pass."""

from apex.amp import __version__, _initialize, compat, lists, opt, rnn_compat, scaler, utils  # noqa: F401
from apex.amp._amp_state import _amp_state, master_params
from apex.amp.amp import (
    float_function,
    half_function,
    init,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from apex.amp.frontend import initialize, load_state_dict, state_dict
from apex.amp.handle import disable_casts, scale_loss

__all__ = [
    "_amp_state",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "lists",
    "load_state_dict",
    "master_params",
    "opt",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "scaler",
    "state_dict",
]
