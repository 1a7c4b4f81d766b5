"""Whether kernels can be built. Importing Triton proves nothing: it needs a C compiler, Python.h and a cache."""

import inspect
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
import triton.runtime.build

from apex._kernels.launch import building, entries
from apex._kernels.launch.launcher import Compiled, Launcher, current_stream


@Launcher
@triton.jit
def _probe(target: tl.tensor) -> None:
    tl.store(target, 1.0)


def probe(device: torch.device) -> None:
    """Launch the smallest kernel, and with it find the quickest way to launch."""
    target = torch.empty(1, dtype=torch.float32, device=device)
    if (compiled := _probe.bind()(device, (1,), target)) is not None:
        with torch.cuda.device(device):
            stream = current_stream(device.index)
            Compiled.entry_of = staticmethod(_quickest_entry(compiled.kernel, stream, target.data_ptr()))


def _quickest_entry(kernel: Any, stream: int, address: int) -> Callable[[Any], entries.Entry]:
    """An entry parses its arguments strictly, so one that has changed raises before it launches."""
    for entry_of in (*entries.QUICK, entries.public):
        try:
            run, setup = entry_of(kernel)
            run(1, 1, 1, stream, *setup, address)
        except (AttributeError, TypeError):
            if entry_of is entries.public:
                raise
        else:
            break
    if entry_of is entries.public:
        warnings.warn(
            "this Triton's launcher is new to apex, so each launch takes longer.", RuntimeWarning, stacklevel=2
        )
    return entry_of


def check_toolchain() -> None:
    """Raise what compiling a new kernel would. The probe may come from a cache that another machine or user filled."""
    if triton.knobs.cache.manager_class is None:
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(dir=triton.knobs.cache.dir))
    if building.BUILDS_C_FOR_EACH_KERNEL:  # later releases build C only once, which any launch shows
        _build_an_empty_module()


def _build_an_empty_module() -> None:
    """With the compiler that Triton finds, and not through its cache. If it has no such function, the probe decides."""
    if (build := getattr(triton.runtime.build, "_build", None)) is not None:
        no_options: list[Any] = [[] for p in inspect.signature(build).parameters.values() if p.default is p.empty][3:]
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "empty.c")).write_text("#include <Python.h>\n")
            build("empty", str(source), folder, *no_options)
