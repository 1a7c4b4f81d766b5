"""O1: PyTorch's autocast, left on for the whole thread."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from apex.amp._autocast_flags import Hold, get_flags, set_flags


class _Thread(threading.local):
    is_managed = False  # whether autocast's flag speaks for amp here; a caller's own thread starts with it off


class _Casts:
    """`device_type` is None unless O1 is on."""

    device_type: str | None = None
    undo = contextlib.ExitStack()


O1, _thread = _Casts(), _Thread()


def turn_on(device_type: str) -> None:
    turn_off()
    O1.device_type = device_type
    O1.undo.callback(Hold(device_type, (True, torch.float16, False)).release)
    O1.undo.callback(setattr, _thread, "is_managed", False)
    _thread.is_managed = True


def turn_off() -> None:
    O1.undo.close()
    O1.device_type = None


def are_on() -> bool:
    if O1.device_type is None:
        return False
    return torch.is_autocast_enabled(O1.device_type) or is_unmanaged_thread()


def is_unmanaged_thread() -> bool:
    return O1.device_type is not None and not torch.compiler.is_compiling() and not _thread.is_managed


@contextlib.contextmanager
def casts(enabled: bool, dtype: torch.dtype = torch.float16) -> Iterator[None]:
    """Under O1, turn the casts on or off for this thread. At other levels, do nothing.

    Autocast's cache of weights is off: the region never ends, so its 16-bit copies would outlive every update.
    """
    kind = O1.device_type
    if kind is None:
        yield
    elif torch.compiler.is_compiling():
        with torch.autocast(kind, dtype, enabled, cache_enabled=False):
            yield
    else:
        before = get_flags(kind)
        was_managed, _thread.is_managed = _thread.is_managed, True
        set_flags(kind, enabled, dtype, False)
        try:
            yield
        finally:
            if O1.device_type == kind:  # or else O1 has ended meanwhile, and has restored what came before it
                set_flags(kind, *before)
                _thread.is_managed = was_managed
