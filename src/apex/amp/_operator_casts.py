"""Where O1 departs from autocast's dtypes. Kernels on its dispatch key reach every way of calling an operator."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from apex._runtime.operands import follow_autocast
from apex._runtime.precision import HALF_DTYPES
from apex.amp._casts import casts

Kernel = Callable[..., Tensor]

# The operators behind `FP32_FUNCS` in `amp.lists`, less those that the CPU's autocast widens itself.
# The matrix exponential is not among them, but fails if those that it calls are widened and it is not.
_FLOAT32_ON_CPU = """
    acos asin cosh sinh tan erfinv exp expm1 log log2 log10 reciprocal rsqrt linalg_matrix_exp
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
    sum sum.dim_IntList cumsum cumprod std std.dim std.correction var var.dim var.correction
    norm.Scalar norm.ScalarOpt_dim frobenius_norm.dim nuclear_norm nuclear_norm.dim dist renorm
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
    softmax.int log_softmax.int softplus gelu layer_norm group_norm cosine_similarity
    upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec
    _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec
    _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec
"""
# These refuse to mix such results with 16-bit operands, which the CPU's autocast does not settle.
_WIDEST_ON_CPU = """
    mv addmv dot vdot tensordot bilinear linalg_cross scatter_add scatter.src index_add index_put
    lerp.Scalar lerp.Tensor
"""
_AFTER_AUTOCAST = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.AutocastCPU)


def override_operators(device_type: str, undo: contextlib.ExitStack) -> None:
    if device_type not in _RULES:
        return
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for name, rule in _RULES[device_type].items():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernel = functools.partial(rule, device_type, operator)
            library.impl(name, kernel, f"Autocast{device_type.upper()}", with_keyset=True)


def _is_o1(device_type: str) -> bool:
    """False in a caller's own bfloat16 block."""
    return torch.get_autocast_dtype(device_type) == torch.float16


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES


def _hidden_from_dynamo(kernel: Kernel) -> Kernel:
    """It would compile a kernel called at a graph break. `torch.compiler.disable` takes seconds to import it."""
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


@_hidden_from_dynamo
def _in_float32(device_type: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Unless the caller names a dtype."""
    if any(map(_is_half, args)) and _is_o1(device_type) and torch.dtype not in map(type, (*args, *kwargs.values())):
        with casts(False):
            return operator(*[arg.float() if _is_half(arg) else arg for arg in args], **kwargs)
    return operator.redispatch(keys & _AFTER_AUTOCAST, *args, **kwargs)


@_hidden_from_dynamo
def _in_widest(device_type: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    if any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args):
        return _in_float32(device_type, operator, keys, *args, **kwargs)
    return operator.redispatch(keys & _AFTER_AUTOCAST, *args, **kwargs)


@_hidden_from_dynamo
def _binary_cross_entropy(device_type: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's autocast refuses it even on float32 input."""
    widened = [arg.float() if isinstance(arg, Tensor) and arg.dtype != torch.float64 else arg for arg in args]
    with casts(False):
        return operator(*widened, **kwargs)


@_hidden_from_dynamo
def _einsum(device_type: str, operator: Any, keys: Any, equation: str, operands: list[Tensor], **kwargs: Any) -> Tensor:
    """Float32 operands stay so: rotary embeddings make their angles this way."""
    is_o1 = _is_o1(device_type)
    if not is_o1 and device_type == "cpu":  # whose autocast casts only the matrix products inside
        return operator.redispatch(keys & _AFTER_AUTOCAST, equation, operands, **kwargs)
    if not is_o1 or any(map(_is_half, operands)):
        operands = [follow_autocast(operand) for operand in operands]
    with casts(False):
        return operator(equation, operands, **kwargs)


_RULES: dict[str, dict[str, Kernel]] = {
    "cpu": {
        "einsum": _einsum,
        **dict.fromkeys(_FLOAT32_ON_CPU.split(), _in_float32),
        **dict.fromkeys(_WIDEST_ON_CPU.split(), _in_widest),
    },
    "cuda": {"einsum": _einsum, "binary_cross_entropy": _binary_cross_entropy},
}
