"""Lets a kernel be scheduled as the one before it on the stream ends, which saves a microsecond or two a launch.

This is NVIDIA's programmatic dependent launch. The kernel takes `EARLY`, and calls `await_previous` before any access.
No kernel releases its successor sooner than it ends: the waiting programs would crowd the first free multiprocessors.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def await_previous(EARLY: tl.constexpr) -> None:
    if EARLY:  # written out, because a Triton built for AMD alone has no `extra.cuda`
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@functools.cache
def early_launch(device: torch.device) -> dict[str, Any]:
    """The constants of such a kernel on `device`."""
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"EARLY": True, "launch_pdl": True}
    return {"EARLY": False}
