"""Runs every numeric self-check on a device, on the path that real work there would take."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from apex._doctor.checks import CHECKS, PYTORCH_ONLY
from apex._doctor.examples import beside_twin
from apex._ops.catalogue import OPERATIONS
from apex._runtime import gate
from apex._runtime.operation import Operation

_WITHOUT_KERNELS = {"path": "pytorch", "why": "built from PyTorch's own fused operators"}


def choose_path(device: torch.device) -> tuple[str, str, str | None]:
    """("triton" or "pytorch", why, and the problem if kernels should run and cannot)."""
    forced = gate.backend()
    if forced == "torch":
        return "pytorch", "APEX_BACKEND=torch", None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if gate.kernels_run_on(device):
                return "triton", "a test kernel compiled and ran" if device.type == "cuda" else "interpreted", None
    except RuntimeError as error:
        return "pytorch", "Triton cannot run", str(error)
    if device.type == "cuda":
        return "pytorch", "Triton cannot run", f"The kernels cannot run on {device}. {gate.kernel_problem(device)}"
    return "pytorch", "the kernels are for NVIDIA and AMD GPUs", None


def check_families(device: torch.device, path: str, why: str) -> list[dict[str, Any]]:
    families = [*(operation.name.replace("_", " ") for operation in OPERATIONS), *CHECKS]
    functions = [*(functools.partial(beside_twin, operation) for operation in OPERATIONS), *CHECKS.values()]
    tolerances = [operation.tolerance for operation in OPERATIONS] + [Operation.tolerance] * len(CHECKS)
    torch.manual_seed(0)
    # On a GPU nearly all the time is spent in compilers, which can run side by side.
    threads = min(len(functions), os.cpu_count() or 1) if device.type == "cuda" and path == "triton" else 1
    with _backend("triton" if path == "triton" else "torch"), ThreadPoolExecutor(threads) as pool:  # small inputs too
        outcomes = list(pool.map(_run, functions, [device] * len(functions), tolerances))
    routes = [_WITHOUT_KERNELS if family in PYTORCH_ONLY else {"path": path, "why": why} for family in families]
    return [{"family": family, **route, **outcome} for family, route, outcome in zip(families, routes, outcomes)]


def _run(check: Callable[[torch.device], Any], device: torch.device, tolerance: float) -> dict[str, Any]:
    try:
        with torch.autograd.set_multithreading_enabled(False):  # or every backward would queue for one thread
            pairs = [(got.detach().cpu().double(), wanted.detach().cpu().double()) for got, wanted in check(device)]
        error = torch.stack([(got - wanted).norm() / wanted.norm().clamp(min=1e-30) for got, wanted in pairs]).max()
    except Exception as failure:
        return {"ok": False, "error": None, "failure": f"{type(failure).__name__}: {failure}".splitlines()[0]}
    if error <= tolerance:
        return {"ok": True, "error": error.item(), "failure": None}
    return {"ok": False, "error": error.item() if error.isfinite() else None, "failure": f"off by {error.item():.1e}"}


@contextlib.contextmanager
def _backend(name: str) -> Iterator[None]:
    before, tf32 = os.environ.get("APEX_BACKEND"), torch.backends.cudnn.allow_tf32
    os.environ["APEX_BACKEND"], torch.backends.cudnn.allow_tf32 = name, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = tf32
        del os.environ["APEX_BACKEND"]
        if before is not None:
            os.environ["APEX_BACKEND"] = before
