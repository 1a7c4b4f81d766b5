"""What O1 must change in PyTorch for a permanent autocast to be right. All of it is private there, and is undone.

Autocast would also cast inside built-in backward formulas, which overflows the gradients of float32 regions. So it is
off while autograd's engine runs, and on again in each hand-written backward whose forward ran with it.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from apex.amp._casts import casts
from apex.amp._operator_casts import override_operators

_MISSING = object()


def patch_pytorch(device_type: str, undo: contextlib.ExitStack) -> None:
    from torch._functorch import config

    override_operators(device_type, undo)
    run_backward = torch.autograd._engine_run_backward

    def run_without_casts(*args: Any, **kwargs: Any) -> Any:
        with casts(False):
            return run_backward(*args, **kwargs)

    def note_casts(ctx: Any) -> None:
        ctx._amp_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None

    replace(torch.autograd, "_engine_run_backward", run_without_casts, undo)
    replace(BackwardCFunction, "__init__", note_casts, undo)
    for name in ("apply", "apply_boxed"):
        if hasattr(BackwardCFunction, name):
            replace(BackwardCFunction, name, _with_forwards_casts(getattr(BackwardCFunction, name)), undo)
    if hasattr(config, "backward_pass_autocast"):  # the same, for compiled graphs
        undo.callback(setattr, config, "backward_pass_autocast", config.backward_pass_autocast)
        config.backward_pass_autocast = "off"


def replace(owner: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    before = getattr(owner, "__dict__", {}).get(name, _MISSING)
    setattr(owner, name, value)
    if before is _MISSING:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)


def _with_forwards_casts(apply: Callable[..., Any]) -> Callable[..., Any]:
    def apply_with_casts(ctx: Any, *grads: Any) -> Any:
        dtype = getattr(ctx, "_amp_dtype", None)
        with casts(dtype is not None, dtype or torch.float16):
            return apply(ctx, *grads)

    return apply_with_casts
