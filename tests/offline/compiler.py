"""Compiles kernels for a GPU that is not there: `python compiler.py TARGET [AREA...]` prints a JSON line per kernel.

Here a launch compiles the kernel for its real CPU arguments and runs nothing, so outputs hold garbage. An AREA is the
name of an operation, whose example is run, or a file `cases/AREA.py` of further variants. That has a function `run()`,
and a list `WIDE` of the kernels that need 128-bit accesses in all their forms.
"""

import json
import re
import runpy
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from apex._doctor.examples import outputs_of, suits_kernels, with_leaves
from apex._kernels.launch import launcher
from apex._kernels.launch.launcher import Launcher
from apex._ops.catalogue import OPERATIONS
from apex._ops.head import sweep
from apex._runtime import gate

CASES = Path(__file__).with_name("cases")


class OfflineDriver:
    def __init__(self, name):
        is_nvidia = name.startswith("sm_")
        self.target = GPUTarget("cuda", int(name[3:]), 32) if is_nvidia else GPUTarget("hip", name, 64)

    def get_current_target(self):
        return self.target

    get_current_device = get_current_target  # keys Triton's cache of kernels

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(target, report):
    """From now on, every launch calls `report(qualified name, compiled kernel, constants)`."""

    def compile_only(self, grid, arguments, constants):
        compiled = self.kernel.warmup(*arguments, grid=grid, **constants, enable_fp_fusion=True)
        report(
            f"{self.kernel.fn.__module__.removeprefix('apex._kernels.')}.{self.kernel.fn.__name__}", compiled, constants
        )

    triton.runtime.driver.set_active(OfflineDriver(target))
    Launcher.launch_through_triton = compile_only
    gate.kernels_run_on = lambda device: True
    if target.startswith("sm_") and int(target[3:]) >= 90:  # the form that these GPUs run
        launcher.early_launch = lambda device: {"EARLY": True, "launch_pdl": True}


def describe(name, compiled, constants):
    code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
    wide = re.search(r"(ld|st)\.global\S*\.(v4\.[bf]32|v2\.b64|v8\.b16)|cp\.async\.cg|_dwordx4", code)
    print(json.dumps({"kernel": name, "wide": bool(wide), "shared": compiled.metadata.shared}))


def run_example(operation):
    arguments, leaves = with_leaves(operation, operation.example(torch.randn(256, 1024, dtype=torch.bfloat16)))
    if not suits_kernels(operation, arguments):  # it is built around an operator that only a GPU has
        return
    print(json.dumps({"example": operation.name}))
    outputs = outputs_of(operation, arguments)
    torch.autograd.grad(outputs, leaves, [torch.empty_like(output) for output in outputs])


def run_case(file):
    case = runpy.run_path(str(file))
    print(json.dumps({"example": None, "must_be_wide": case["WIDE"]}))
    case["run"]()


if __name__ == "__main__":
    compile_instead_of_launching(sys.argv[1], describe)
    sweep._rows_to_compute = lambda head, *_: len(head.target)  # no kernel runs, so none has counted them
    areas = sys.argv[2:]
    for operation in OPERATIONS:
        if operation.name in areas or not areas:
            run_example(operation)
    for file in sorted(CASES.glob("*.py")):
        if file.stem in areas or not areas:
            run_case(file)
