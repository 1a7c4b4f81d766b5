import importlib
import json
import pkgutil
from pathlib import Path

import pytest

from support import run_python

pytest.importorskip("triton")


def all_kernels():
    from apex import _kernels
    from apex._kernels.launch.launcher import Launcher

    modules = [importlib.import_module(m.name) for m in pkgutil.walk_packages(_kernels.__path__, "apex._kernels.")]
    functions = [value.kernel.fn for m in modules for value in vars(m).values() if isinstance(value, Launcher)]
    return {f"{function.__module__.removeprefix('apex._kernels.')}.{function.__name__}" for function in functions}


def examples_without_a_wide_kernel(lines):
    is_wide, current = {}, None
    for line in lines:
        current = line.get("example", current)
        is_wide[current] = is_wide.get(current) or line.get("wide")
    return [name for name, found in is_wide.items() if name and not found]


OTHER_GPUS = [pytest.param(name, marks=pytest.mark.other_gpus) for name in ("sm_80", "sm_100", "sm_120", "gfx942")]


@pytest.mark.parametrize("target", ["sm_90", *OTHER_GPUS])
def test_every_kernel_compiles_and_hot_ones_use_wide_accesses(target):
    done = run_python(Path(__file__).with_name("compiler.py"), target, APEX_BACKEND="triton")
    if "ROCm linker" in done.stderr:
        pytest.skip("this Triton needs ld.lld for AMD targets: set TRITON_HIP_LLD_PATH")
    assert done.returncode == 0, done.stderr[-4000:]
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    compiled = [line for line in lines if "kernel" in line]
    assert {line["kernel"] for line in compiled} == all_kernels()
    assert examples_without_a_wide_kernel(lines) == []
    hot = {name for line in lines for name in line.get("must_be_wide", [])}
    assert hot <= all_kernels()
    assert [line for line in compiled if line["kernel"] in hot and not line["wide"]] == []
    assert [line for line in compiled if line["shared"] > 64 * 1024] == []
