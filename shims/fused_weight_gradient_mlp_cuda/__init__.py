"""Megatron's gradient accumulation fusion: main_grad += grad_outputᵀ·input, in place."""

import torch
from torch import Tensor

from apex._ops.weight_gradient import accumulate_weight_gradient
from apex._runtime.precision import HALF_DTYPES

__all__ = ["wgrad_gemm_accum_fp16", "wgrad_gemm_accum_fp32"]


def wgrad_gemm_accum_fp32(input: Tensor, grad_output: Tensor, main_grad: Tensor, /) -> None:
    """For a float32 `main_grad`. The product of 16-bit inputs is never rounded to 16 bits."""
    if main_grad.dtype != torch.float32:
        raise RuntimeError(
            f"main_grad has dtype {main_grad.dtype}, not float32. For 16 bits use wgrad_gemm_accum_fp16."
        )
    accumulate_weight_gradient(input, grad_output, main_grad)


def wgrad_gemm_accum_fp16(input: Tensor, grad_output: Tensor, main_grad: Tensor, /) -> None:
    """For three float16 or three bfloat16 tensors."""
    if main_grad.dtype not in HALF_DTYPES:
        raise RuntimeError(
            f"main_grad has dtype {main_grad.dtype}, not 16 bits. For float32 use wgrad_gemm_accum_fp32."
        )
    accumulate_weight_gradient(input, grad_output, main_grad)
