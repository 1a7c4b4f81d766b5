"""Notices PyTorch's functions that somebody has replaced. Programs and twins would call those in the wrong places."""

import types
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from apex._optimize.tracing.reach import Reach
from apex._optimize.tracing.refusal import Refusal

# The fused layers call these, and patterns are tested against them.
_RELIED_ON = ("linear", "silu", "gelu", "layer_norm", "rms_norm", "dropout")
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def is_foreign(function: Any) -> bool:
    """By its globals, since a wrapper may have taken every other attribute of the original."""
    package = getattr(function, "__globals__", {}).get("__name__", "")
    return not (isinstance(function, _BUILT_IN) or package.startswith(("torch.", "apex._optimize.")))


def is_replaced(name: str) -> bool:
    """In `torch.nn.functional`."""
    return is_foreign(function := getattr(F, name)) or function.__name__ != name


def rely_on_pytorchs_functions(reach: Reach) -> None:
    reach.add_library_class(Tensor)
    for name in _RELIED_ON:
        reach.read(vars(F), name, is_library=True)
        if is_replaced(name):
            raise Refusal(f"runs while `torch.nn.functional.{name}` is replaced")
