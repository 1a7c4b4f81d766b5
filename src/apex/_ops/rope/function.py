"""Rotary position embedding: the choice of path, and autograd. It is linear, so each backward is the adjoint."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.gate import use_kernel
from apex._ops.rope.layouts import Layout
from apex._ops.rope.twin import rope_torch
from apex._ops.torch_private import is_batched

MOST_FEATURES = 8192  # a program holds whole heads


def rope(x: Tensor, layout: Layout, adjoint: bool = False) -> Tensor:
    """Differentiable in `x`, to any order."""
    if not _takes_kernel(x, layout):
        return rope_torch(x, layout, adjoint)
    if x.requires_grad and torch.is_grad_enabled():
        return _Rope.apply(x, layout, adjoint)
    return _rope_kernel(x, layout, adjoint)


def forward_into_context(ctx: Any, x: Tensor, layout: Layout) -> Tensor:
    """The body of a Function's `forward`."""
    _save(ctx, layout, False)
    return rope(x, layout)


def backward_from_context(ctx: Any, dy: Tensor) -> Tensor:
    """The body of its `backward`."""
    kind, transposed, image_size, adjoint = ctx.options
    return rope(dy, Layout(kind, ctx.saved_tensors, transposed, image_size), not adjoint)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, adjoint: bool) -> Tensor:
        _save(ctx, layout, adjoint)
        return _rope_kernel(x, layout, adjoint)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return backward_from_context(ctx, dy), None, None


def _save(ctx: Any, layout: Layout, adjoint: bool) -> None:
    ctx.options = layout.kind, layout.transposed, layout.image_size, adjoint
    ctx.save_for_backward(*layout.tables)


def _takes_kernel(x: Tensor, layout: Layout) -> bool:
    return (
        use_kernel(x, *layout.tables)
        and x.numel() > 0
        and layout.tables[0].numel() > 0
        and x.shape[-1] <= MOST_FEATURES
        and not is_batched(x)
    )


def _rope_kernel(x: Tensor, layout: Layout, adjoint: bool) -> Tensor:
    from apex._kernels.rope import rotate

    tables: list[Any] = [None if table is None else table.contiguous() for table in layout.tables]
    heads, features = x.shape[-2:]
    row = heads * features
    if layout.kind == "sequences":
        strides = (row, x.shape[0] * row, features) if layout.transposed else (x.shape[1] * row, row, features)
        y = x.new_empty_strided(x.shape, (*strides, 1))
        rotate(x, y, x.shape, (*x.stride(), *strides), tables[0], tables[1], adjoint)
        return y
    y = x.new_empty(x.shape)
    if layout.kind == "packed":
        all_strides = (x.stride(0), 0, x.stride(1), x.stride(2), row, 0, features)
        rotate(x, y, (x.shape[0], 1, heads, features), all_strides, tables[0], None, adjoint, tables[2])
        return y
    (height, width), half = map(int, layout.image_size), features // 2
    shape = (height * width, x.shape[0], heads, half)
    all_strides = (x.stride(1), x.stride(0), x.stride(2), x.stride(3), row, height * width * row, features)
    rotate(x, y, shape, all_strides, tables[0], tables[1], adjoint, cycle=(width, height))
    rotate(x[..., half:], y[..., half:], shape, all_strides, tables[2], tables[3], adjoint, cycle=(1, width))
    return y
