"""What O1 must change in PyTorch for a permanent autocast to be right. All of it is private there, and is undone.

Autocast would also cast inside built-in backward formulas, which overflows the gradients of float32 regions. So it is
off while autograd's engine runs, and on again in each hand-written backward whose forward ran with it.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from apex.amp._casts import casts

_MISSING = object()


def patch_pytorch(device_type: str, undo: contextlib.ExitStack) -> None:
    from torch._functorch import config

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
    if device_type == "cuda":
        _allow_binary_cross_entropy(undo)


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


def _allow_binary_cross_entropy(undo: contextlib.ExitStack) -> None:
    """CUDA's autocast refuses it even on float32 input. Replacing that rule reaches every way of calling it."""

    def in_float32(*args: Any, **kwargs: Any) -> Tensor:
        widened = [arg.float() if isinstance(arg, Tensor) and arg.dtype != torch.float64 else arg for arg in args]
        with torch.autocast("cuda", enabled=False):
            return torch.ops.aten.binary_cross_entropy(*widened, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        library.impl("binary_cross_entropy", in_float32, "AutocastCUDA")
    undo.callback(library._destroy)
