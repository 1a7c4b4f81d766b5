"""Helpers that tests share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]

# Largest accepted error, relative to the size of the expected values. float32 and float64: a few dozen operations,
# each within 2 units in the last place. 16-bit: a whole unit, because the interpreter truncates to bfloat16.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def assert_close(got, want, roundings=1, dtype=None):
    """Compare element by element with a reference of higher precision.

    `roundings` counts how often the value was rounded to `dtype` (by default its own) on the way.
    """
    assert got.shape == want.shape
    dtype = dtype or got.dtype
    tolerance = TOLERANCE[dtype] * roundings
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    finite = want[want.isfinite()]
    typical = finite.square().mean().sqrt().item() if finite.numel() else 0.0
    subnormal = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * typical + subnormal, equal_nan=True)


@contextlib.contextmanager
def no_host_sync():
    """Raises if the host waits for the GPU inside the block."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def saved_tensors(function):
    """The result of `function()`, and the tensors that it saved for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t.detach(), lambda t: t):
        return function(), saved


def run_python(*arguments, cwd=None, **variables):
    """Run Python in a new process, free of the tiers' variables, with `variables` added to its environment."""
    environment = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "APEX_BACKEND")}
    environment["PYTHONPATH"] = os.pathsep.join(str(ROOT / folder) for folder in ("src", "shims", "tests"))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=1500)
