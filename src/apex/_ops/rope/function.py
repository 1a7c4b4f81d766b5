"""Rotary position embedding: the choice of path, and autograd. It is linear, so each backward is the adjoint."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.rope.layouts import Layout
from apex._ops.rope.twin import rope_torch
from apex._runtime.autograd import fresh
from apex._runtime.gate import kernels, use_kernel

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
    return fresh(rope(x, layout))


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
    )


def _rope_kernel(x: Tensor, layout: Layout, adjoint: bool) -> Tensor:
    return kernels("elementwise.rope").rope(
        layout.kind, layout.transposed, layout.image_size, adjoint, x, *layout.tables
    )
