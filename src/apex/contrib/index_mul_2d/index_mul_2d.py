"""`index_mul_2d`, in PyTorch operators, which check the indices and have derivatives of every order."""

import torch
from torch import Tensor

from apex._runtime.operands import check_device, check_floating
from apex._runtime.precision import HALF_DTYPES
from apex._runtime.torch_private import is_plain_eager


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """out[i, :] = in1[idx1[i], :] · in2[i, :], for in1 (R, D), in2 (S, D) and idx1 (S,) with values in [0, R)."""
    _check(in1, in2, idx1)
    # Inside a transform such as vmap, `requires_grad` does not tell whether a gradient will come.
    if in1.dtype in HALF_DTYPES and torch.is_grad_enabled() and (in1.requires_grad or not is_plain_eager()):
        # The gradient of a row that is picked many times must be summed in float32.
        return (in1.float().index_select(0, idx1) * in2).to(in2.dtype)
    return in1.index_select(0, idx1) * in2


def _check(in1: Tensor, in2: Tensor, idx1: Tensor) -> None:
    shapes = (in1.shape, in2.shape, idx1.shape)
    if [len(shape) for shape in shapes] != [2, 2, 1] or in2.shape != (idx1.shape[0], in1.shape[1]):
        raise RuntimeError(
            f"in1, in2 and idx1 have shapes {[tuple(shape) for shape in shapes]}, but need (R, D), (S, D) and (S,)."
        )
    check_floating("in1", in1)
    if in1.dtype != in2.dtype:
        raise RuntimeError(f"in1 has dtype {in1.dtype}, but in2 has {in2.dtype}. Cast one of them.")
    if idx1.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"idx1 has dtype {idx1.dtype}, but it must be int64 or int32.")
    check_device("in2", in2, in1)
    check_device("idx1", idx1, in1)
