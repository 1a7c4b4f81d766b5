"""The one place that chooses between a Triton kernel and its PyTorch twin."""

import functools
import os
import subprocess
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from apex._runtime.signatures import PLAIN_TYPES as PLAIN_TYPES
from apex._runtime.torch_private import constant_when_compiled, holds_its_values, is_plain_eager
from apex._runtime.torch_private.shortcuts import variable_test

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Function = TypeVar("Function", bound=Callable[..., Any])

_is_backend_set = variable_test("APEX_BACKEND")

_working: set[torch.device] = set()  # the GPUs that have passed the probe
_unwarned = threading.Lock()  # taken for good by the thread that warns


def use_kernel(first: Tensor, *others: Tensor | None, small: bool = False) -> bool:
    """Whether an operation on these tensors takes its kernel.

    `small` says that the problem is too small to repay a launch from Python. float64 always takes the twin.
    """
    if not is_plain_eager():
        return False
    forced = backend()
    if small and forced != "triton":
        return False
    device = first.device
    for tensor in (first, *others):
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.dtype is torch.float64
            or tensor.device != device
            or not holds_its_values(tensor)
        ):
            return False
    return (device in _working and forced != "torch") or kernels_run_on(device)


def use_operator(first: Tensor, *others: Tensor | None, gains: bool) -> bool:
    """Whether an operation on these tensors, which torch.compile is tracing, takes its kernel as an operator.

    `gains` says that the kernel is faster than what the compiler would make of the twin.
    """
    for tensor in (first, *others):
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or tensor.dtype is torch.float64
            or tensor.device != first.device
            or tensor.layout is not torch.strided
        ):
            return False
    return _takes_operator(first.device, gains)


@constant_when_compiled
def _takes_operator(device: torch.device, gains: bool) -> bool:
    return (gains or backend() == "triton") and kernels_run_on(device)


def uses_kernels(device: torch.device | str) -> bool:
    """Whether apex runs its Triton kernels on `device`, as opposed to PyTorch's operators."""
    return kernels_run_on(torch.empty(0, device=device).device)


def kernels_run_on(device: torch.device) -> bool:
    """Whether kernels are used on `device`. The first time that a GPU cannot have them, warn."""
    forced = backend()
    if forced == "torch":
        return False
    if device in _working:
        return True
    if device.type != "cuda":
        if forced != "triton" or device.type != "cpu":
            return False
        if torch.cuda.is_available() and not _is_interpreting():
            return False  # the CPU side of a GPU run
    problem = kernel_problem(device)
    if problem is None:
        if device.type == "cuda":
            _working.add(device)
        return True
    if forced == "triton":
        raise RuntimeError(f"APEX_BACKEND=triton, but apex's kernels cannot run on {device}: {problem}")
    if _unwarned.acquire(blocking=False):
        warnings.warn(
            f"apex is using slower PyTorch operators, because its kernels cannot run: {problem} "
            "APEX_BACKEND=torch silences this.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether the host can read `tensor` without waiting for a device."""
    return tensor.is_cpu


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without its second of imports until something is really being compiled."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)


def backend() -> str:
    """APEX_BACKEND: "torch", "triton", or "" for the automatic choice."""
    if not _is_backend_set():
        return ""
    value = os.environ.get("APEX_BACKEND", "")
    if value not in ("", "torch", "triton"):
        raise ValueError(f"APEX_BACKEND is {value!r}. Set it to 'torch' or 'triton', or leave it unset.")
    return value


@functools.cache
def kernel_problem(device: torch.device) -> str | None:
    """Launch a trivial kernel, once per device. Returns None if it ran, or else the cause and the fix."""
    if device.type == "cuda" and _is_interpreting():
        return "TRITON_INTERPRET is set, and the interpreter cannot reach GPU memory. Unset it."
    if device.type != "cuda" and not _is_interpreting():
        return "there is no GPU. Unset APEX_BACKEND, or set TRITON_INTERPRET=1 to interpret the kernels."
    try:
        from apex._kernels.launch.probe import check_toolchain, probe

        if device.type == "cuda" and backend() != "triton":  # forced kernels may all come from a read-only cache
            check_toolchain()
        probe(device)
    except torch.OutOfMemoryError:
        raise  # passes, so it must not be remembered as a broken installation
    except Exception as error:
        return f"{_cause_of(error)}. {_fix_for(error)}"
    return None


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _cause_of(error: Exception) -> str:
    if isinstance(error, subprocess.CalledProcessError):  # its text is a long command line
        return f"the C compiler failed with exit status {error.returncode}"
    detail = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {detail.rstrip('.')}"


def _fix_for(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install the Triton release that your PyTorch requires (`pip show torch` names it)."
    if isinstance(error, subprocess.CalledProcessError):
        return "Triton could not build its C launcher, usually for want of Python.h. Install python3-dev."
    if "C compiler" in str(error) or (isinstance(error, OSError) and error.filename == os.environ.get("CC", "")):
        return "Triton needs a C compiler. Install gcc or clang, or point CC at one."
    if isinstance(error, OSError):
        return "Point TRITON_CACHE_DIR at a folder that you can write to."
    if "libcuda" in str(error):
        return "Point TRITON_LIBCUDA_PATH at the folder that holds the driver's libcuda.so.1."
    return "Check that your Triton release is the one that your PyTorch requires, and that it supports this GPU."
