"""A linear layer's weight gradient: by itself, or added to a buffer without being formed first."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.operands import check_device
from apex._runtime.precision import HALF_DTYPES
from apex._runtime.torch_private import is_plain_eager

# Elements converted to float32 at a time, where there is no mixed product.
CHUNK = 2**24
# Elements in an operand of one product. With more, cuBLAS 13 on an H100 can leave the last rows out of the sum.
LARGEST_OPERAND = 2**31 - 1

Method = Callable[[Tensor, Tensor, Tensor], None]


def accumulate_weight_gradient(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    """main_grad += dyᵀ·x over all leading dimensions. The product is never rounded below the dtype of `main_grad`."""
    _check(x, dy, main_grad)
    if not (x.numel() and dy.numel()):
        return
    with torch.no_grad():
        if x.dtype == main_grad.dtype:
            add: Method = _add_alike
        elif is_plain_eager() and all(type(tensor) in PLAIN_TYPES for tensor in (x, dy, main_grad)):
            add = _best_method(x.device, x.dtype)
        else:
            add = _add_converted
        for block in _blocks_of_rows(x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])):
            add(*block, main_grad)


def weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
    """dyᵀ·x of two matrices of one dtype, unchecked."""
    (x, dy), *others = _blocks_of_rows(x, dy)
    gradient = torch.mm(dy.t(), x)
    for block in others:
        _add_alike(*block, gradient)
    return gradient


def product_into(out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
    """out = left·right, or += if it `adds`. `out` may be float32 for 16-bit operands. Unchecked."""
    addmm: Any = torch.addmm
    if out.dtype == left.dtype:
        addmm(out, left, right, beta=int(adds), out=out)
    elif (method := _best_method(out.device, left.dtype)) is _add_in_place:
        addmm(out, left, right, out_dtype=torch.float32, beta=int(adds), out=out)
    else:
        method(right, left.t(), out if adds else out.zero_())


def _blocks_of_rows(x: Tensor, dy: Tensor) -> list[tuple[Tensor, Tensor]]:
    if not is_plain_eager() or max(x.numel(), dy.numel()) <= LARGEST_OPERAND:
        return [(x, dy)]
    rows = max(8, LARGEST_OPERAND // max(x.shape[1], dy.shape[1]) // 8 * 8)  # eights keep each block aligned
    return list(zip(x.split(rows), dy.split(rows)))


def _add_alike(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    main_grad.addmm_(dy.t(), x)


def _add_in_place(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    addmm: Any = torch.addmm  # its stub lacks this overload in some releases
    addmm(main_grad, dy.t(), x, out_dtype=torch.float32, out=main_grad)


def _add_product(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    main_grad.add_(torch.mm(dy.t(), x, out_dtype=torch.float32))


def _add_converted(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    rows = max(1, CHUNK // (x.shape[1] + dy.shape[1]))
    for x_rows, dy_rows in zip(x.split(rows), dy.split(rows)):
        main_grad.addmm_(dy_rows.float().t(), x_rows.float())


@functools.cache
def _best_method(device: torch.device, dtype: torch.dtype) -> Method:
    """Which mixed products exist depends on the PyTorch release and on the device, so try each on scratch tensors."""
    operand = torch.zeros((8, 8), dtype=dtype, device=device)
    for method in (_add_in_place, _add_product):
        try:
            method(operand, operand, operand.float())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            continue
        return method
    return _add_converted


def _check(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    if not (x.dim() and dy.dim()) or math.prod(x.shape[:-1]) != math.prod(dy.shape[:-1]):
        raise RuntimeError(
            f"input has shape {tuple(x.shape)} and grad_output {tuple(dy.shape)}, but they need the same rows."
        )
    if main_grad.shape != (dy.shape[-1], x.shape[-1]):
        raise RuntimeError(
            f"main_grad has shape {tuple(main_grad.shape)}, but the weight gradient has {(dy.shape[-1], x.shape[-1])}."
        )
    if dy.dtype != x.dtype:
        raise RuntimeError(f"grad_output has dtype {dy.dtype}, but input has {x.dtype}. Cast one of them.")
    if main_grad.dtype != x.dtype and not (main_grad.dtype == torch.float32 and x.dtype in HALF_DTYPES):
        raise RuntimeError(
            f"main_grad has dtype {main_grad.dtype} and input {x.dtype}. "
            "It needs the input's dtype, or float32 for 16-bit input."
        )
    check_device("grad_output", dy, x)
    check_device("main_grad", main_grad, x)
