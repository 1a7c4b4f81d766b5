"""Reapex: mixed precision, fused optimizers and fused layers for PyTorch, under NVIDIA Apex's import paths."""

import apex._runtime.switch  # before anything else is loaded

# isort: split
import importlib
import types

import apex._runtime.not_provided
import apex.contrib.optimizers  # noqa: F401  (callers reach it from a bare `import apex`)
from apex import (
    amp,
    contrib,
    fp16_utils,
    fused_dense,
    mlp,
    multi_tensor_apply,
    nn,
    normalization,
    optimizers,
    parallel,
    transformer,
)
from apex._optimize.api import explain, float32_state_dict, optimize
from apex._runtime.gate import uses_kernels

__all__ = [
    "amp",
    "contrib",
    "explain",
    "float32_state_dict",
    "fp16_utils",
    "fused_dense",
    "mlp",
    "multi_tensor_apply",
    "nn",
    "normalization",
    "optimize",
    "optimizers",
    "parallel",
    "transformer",
    "uses_kernels",
]
__version__ = "1.0"


def __getattr__(name: str) -> types.ModuleType:
    if name == "pyprof":  # its callers reach it from a bare import, but few others need it
        return importlib.import_module("apex.pyprof")
    raise AttributeError(f"module 'apex' has no attribute {name!r}")
