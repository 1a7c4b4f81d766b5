"""Whether kernels can be built. Importing Triton proves nothing: it needs a C compiler, Python.h and a cache."""

import os
import shutil
import subprocess
import sysconfig
import tempfile

import torch
import triton
import triton.language as tl

from apex._kernels.launch.launcher import Launcher

# Later releases build C only once, which any launch shows.
_BUILDS_C_FOR_EACH_KERNEL = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7)


@Launcher
@triton.jit
def _probe(target: tl.tensor) -> None:
    tl.store(target, 1.0)


def probe(device: torch.device) -> None:
    """Launch the smallest kernel."""
    target = torch.empty(1, dtype=torch.float32, device=device)
    for _ in range(2):  # the second launch takes the launcher's own route
        _probe(device, (1,), target)


def check_toolchain() -> None:
    """Raise what compiling a new kernel would. The probe may come from a cache that another machine or user filled."""
    if triton.knobs.cache.manager_class is None:
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(dir=triton.knobs.cache.dir))
    if _BUILDS_C_FOR_EACH_KERNEL and triton.knobs.build.impl is None:
        _check_compiler()


def _check_compiler() -> None:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        raise RuntimeError("there is no C compiler on PATH")
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-E", "-x", "c", f"-I{headers}", "-"]
    subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=True)
