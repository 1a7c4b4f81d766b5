"""The product of weight normalisation."""

import torch
from torch import Tensor

from apex._runtime.gate import KERNEL_DTYPES, PLAIN_TYPES
from apex._runtime.precision import autocast_off, compute_dtype
from apex._runtime.torch_private import is_plain_eager
from apex._runtime.torch_private.operators import fused_weight_norm


def norm_except(v: Tensor, dim: int | None) -> Tensor:
    """The 2-norms over all dimensions but `dim`, in float32 or wider, shaped to broadcast against `v`."""
    others = None if dim is None else [axis for axis in range(v.dim()) if axis != dim % v.dim()]
    return torch.linalg.vector_norm(v, dim=others, keepdim=dim is not None, dtype=compute_dtype(v))


def weight_norm(v: Tensor, g: Tensor, dim: int | None) -> Tensor:
    """g · v / ‖v‖, in the dtype of `v`."""
    with autocast_off(v):
        if fused_weight_norm is not None and dim is not None and _fits_fused_operator(v, g, dim % v.dim()):
            return fused_weight_norm(v, g, dim % v.dim())
        return (v * (g / norm_except(v, dim))).to(v.dtype)


def _fits_fused_operator(v: Tensor, g: Tensor, dim: int) -> bool:
    is_plain = is_plain_eager() and type(v) in PLAIN_TYPES and v.is_cuda and v.is_contiguous()
    return is_plain and dim in (0, v.dim() - 1) and g.dtype == v.dtype in KERNEL_DTYPES and 0 < v.numel() < 2**31
