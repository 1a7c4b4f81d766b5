"""The dtype of a norm's output."""

import contextlib
import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._runtime.precision import HALF_DTYPES, autocast_dtype
from apex._runtime.torch_private import constant_when_compiled

# A dtype, or whose it is. None is that of PyTorch's own norm. "half weight" is the input's, except that float32 input
# follows a 16-bit weight outside autocast.
Named: TypeAlias = Literal["input", "weight", "half weight", "promoted"]
Output: TypeAlias = Named | torch.dtype | None

NAMED_OUTPUTS = (None, "input", "half weight", "weight", "promoted")
_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


def check_output(output: Output) -> None:
    if output not in (_DTYPES if isinstance(output, torch.dtype) else NAMED_OUTPUTS):
        raise ValueError(
            f"output_dtype is {output!r}. Give None, 'input', 'weight', 'promoted', or a floating-point dtype of at "
            "least 16 bits."
        )


def output_dtype(
    output: Output, x: Tensor, dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None, centred: bool
) -> torch.dtype:
    """For the norm of values in `dtype` that come from the input `x`."""
    check_output(output)
    if isinstance(output, torch.dtype):
        return output
    if output == "input":
        return x.dtype
    gain = dtype if weight is None else weight.dtype
    shift = dtype if bias is None else bias.dtype
    if output == "weight":
        return gain
    if output == "promoted":
        return torch.promote_types(dtype, torch.promote_types(gain, shift))
    autocast = autocast_dtype(x)
    if output == "half weight":
        return gain if autocast is None and dtype == torch.float32 and gain in HALF_DTYPES else dtype
    if autocast is None and dtype == gain == shift:
        return dtype
    return _like_pytorch(
        x.device, autocast, centred, dtype, None if weight is None else gain, None if bias is None else shift
    )


@constant_when_compiled
def _like_pytorch(*kind_of_call: object) -> torch.dtype:
    """torch.compile would trace through the cache."""
    return _ask_pytorch(*kind_of_call)


@functools.cache
def _ask_pytorch(
    device: torch.device, autocast: torch.dtype | None, centred: bool, dtype: torch.dtype, *others: torch.dtype | None
) -> torch.dtype:
    """The answer differs between devices and releases."""

    def attempt() -> torch.dtype:
        x, weight, bias = [
            None if one is None else torch.empty(8, dtype=one, device=device) for one in (dtype, *others)
        ]
        assert x is not None
        with contextlib.nullcontext() if autocast is None else torch.autocast(device.type, autocast):
            try:
                return (F.layer_norm(x, (8,), weight, bias) if centred else F.rms_norm(x, (8,), weight)).dtype
            except RuntimeError:  # it refuses this mixture
                return dtype

    # A new thread is hidden from whatever traces, transforms or counts the caller's operators.
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
        warnings.filterwarnings("ignore", "Mismatch dtype")
        return pool.submit(attempt).result()
