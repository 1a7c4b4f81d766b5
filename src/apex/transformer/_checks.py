"""Checks of sizes. A wrong size raises AssertionError, which is what callers of NVIDIA Apex catch."""

import operator


def positive(name: str, value: int) -> int:
    """`value` as a plain int, which must be 1 or more."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer.") from None
    if count < 1:
        raise AssertionError(f"{name} is {value}, but must be at least 1.")
    return count


def share_of(name: str, size: int, parts: int, parts_name: str = "the tensor parallel size") -> int:
    """size / parts, which must be whole."""
    if parts < 1 or size % parts:
        raise AssertionError(f"{name} ({size}) is not divisible by {parts_name} ({parts}).")
    return size // parts
