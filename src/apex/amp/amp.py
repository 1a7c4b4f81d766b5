"""O1's casts for callers' own functions, and the `init` of the 2018 API."""

from typing import Any

import torch

from apex.amp._amp_state import _amp_state
from apex.amp._functions import float_function, half_function, promote_function, register
from apex.amp.handle import AmpHandle, NoOpHandle, start_casts

__all__ = [
    "float_function",
    "half_function",
    "init",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
]


def register_half_function(module: Any, name: str) -> None:
    """While O1 is on, wrap this attribute in `half_function`."""
    register(module, name, half_function)


def register_float_function(module: Any, name: str) -> None:
    """While O1 is on, wrap this attribute in `float_function`."""
    register(module, name, float_function)


def register_promote_function(module: Any, name: str) -> None:
    """While O1 is on, wrap this attribute in `promote_function`."""
    register(module, name, promote_function)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> NoOpHandle:
    """Turn on O1's casts, on the GPU if there is one, and return a handle that scales losses."""
    if not enabled:
        return NoOpHandle()
    is_older_call = isinstance(loss_scale, bool)  # until 2019 the second argument was enable_caching
    scale, caching = ("dynamic", bool(loss_scale)) if is_older_call else (loss_scale, enable_caching)
    handle = _amp_state.handle = AmpHandle(scale, caching, verbose)
    start_casts("cuda" if torch.cuda.is_available() else "cpu")
    return handle
