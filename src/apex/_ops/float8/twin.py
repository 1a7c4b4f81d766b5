"""The product of two rounded matrices as a differentiable function, for transforms, tracers and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.float8.casts import padded, rounded
from apex._ops.float8.products import format_for, product


class RoundedProduct(torch.autograd.Function):
    """left·rightᵀ in float32. Its gradients are such products too, as if rounding had a slope of 1."""

    generate_vmap_rule = True

    @staticmethod
    def forward(left: Tensor, right: Tensor, by_row: bool, of_gradient: bool) -> Tensor:
        a = rounded(padded(left), format_for(left.device, of_gradient and not by_row), by_row)
        b = rounded(padded(padded(right).t()).t(), format_for(left.device, False), by_row)
        return product(a, b, torch.float32, None, not of_gradient)[:, : right.shape[0]].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.by_row = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        left, right = ctx.saved_tensors
        dleft = RoundedProduct.apply(grad, right.t(), ctx.by_row, True).to(left.dtype)
        return dleft, RoundedProduct.apply(grad.t(), left.t(), ctx.by_row, True).to(right.dtype), None, None
