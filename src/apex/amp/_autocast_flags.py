"""Holds a thread's autocast flags at O1's values, and hands the program its own back afterwards.

A `torch.autocast` block ends by restoring the flags that it found, which would undo a switch made inside it. Its
`__exit__` is bound by then. So, until such blocks have ended, the first and the last function that it calls are ours.
"""

import threading

import torch

Flags = tuple[bool, torch.dtype, bool]  # enabled, dtype, and whether weights are cached

_leave_block, _set_cache_enabled = torch.autocast_decrement_nesting, torch.set_autocast_cache_enabled


def get_flags(device_type: str) -> Flags:
    return (
        torch.is_autocast_enabled(device_type),
        torch.get_autocast_dtype(device_type),
        torch.is_autocast_cache_enabled(),
    )


def set_flags(device_type: str, enabled: bool, dtype: torch.dtype, caches: bool) -> None:
    torch.set_autocast_enabled(device_type, enabled)
    torch.set_autocast_dtype(device_type, dtype)
    _set_cache_enabled(caches)


class Hold:
    """Sets this thread's flags until `release`. Blocks that are entered meanwhile still set their own."""

    def __init__(self, device_type: str, flags: Flags) -> None:
        _settle()
        self.device_type, self.flags, self.is_released = device_type, flags, False
        self.apply()
        _thread.holds.append(self)
        _settle()

    def apply(self) -> None:
        self.depth, self.programs_flags = _depth(), get_flags(self.device_type)
        set_flags(self.device_type, *self.flags)

    def lift(self) -> None:
        set_flags(self.device_type, *self.programs_flags)

    def release(self) -> None:
        self.is_released = True
        _settle()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.holds: list[Hold] = []  # oldest first; a released one stays until the blocks entered under it have ended


_thread = _Thread()
_watched_threads: set[int] = set()


def _depth() -> int:
    torch.autocast_increment_nesting()
    return _leave_block()


def _settle() -> None:
    """Bring the flags in line with the holds, and watch the ends of blocks for as long as one can upset them."""
    depth = _depth()
    for hold in list(_thread.holds):
        if hold.is_released and depth <= hold.depth:
            _thread.holds.remove(hold)
            if depth == hold.depth:
                hold.lift()
        elif depth < hold.depth:
            hold.apply()
    if any(hold.depth or hold.is_released for hold in _thread.holds):
        _watched_threads.add(threading.get_ident())
    else:
        _watched_threads.discard(threading.get_ident())
    torch.autocast_decrement_nesting = _begin_exit if _watched_threads else _leave_block
    torch.set_autocast_cache_enabled = _finish_exit if _watched_threads else _set_cache_enabled


def _begin_exit() -> int:
    depth = _leave_block()
    for hold in _thread.holds:
        if depth < hold.depth:
            hold.lift()  # a block for another kind of device would not restore these flags
    return depth


def _finish_exit(enabled: bool) -> None:
    _set_cache_enabled(enabled)
    if _thread.holds:
        _settle()
