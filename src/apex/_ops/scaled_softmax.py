"""softmax(scale · x) over the last dimension, plain, masked or causal: checks, the twin, the path and autograd."""

from typing import Any

import torch
from torch import Tensor

from apex._runtime.autograd import fresh, use_backward_kernel
from apex._runtime.gate import PLAIN_TYPES, use_kernel
from apex._runtime.precision import compute_dtype
from apex._runtime.torch_private import is_plain_eager

Scale = float | Tensor

MASKED_SCORE = -10000.0


def scaled_softmax(x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
    """Differentiable. The result is contiguous, and not a view."""
    if is_plain_eager() and type(x) in PLAIN_TYPES:
        if x.requires_grad and torch.is_grad_enabled():
            return _ScaledSoftmax.apply(x, mask, scale, causal)
        return scaled_softmax_forward(x, mask, scale, causal)
    _check(x, mask, causal)
    return scaled_softmax_torch(x, mask, scale, causal)


def scaled_softmax_forward(x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
    """No autograd."""
    _check(x, mask, causal)
    if x.numel() and use_kernel(x, mask):
        from apex._kernels.row_softmax.scaled_softmax import forward

        if mask is not None:
            if mask.stride(3) != 1 or mask.shape[3] != x.shape[3]:
                mask = mask.expand(-1, -1, -1, x.shape[3]).contiguous()
            mask = mask.view(torch.uint8)
        return forward(x.contiguous(), mask, float(scale), causal)
    with torch.no_grad():
        return scaled_softmax_torch(x, mask, scale, causal)


def scaled_softmax_backward(dy: Tensor, y: Tensor, scale: Scale, causal: bool) -> Tensor:
    """scale · y · (dy − Σ dy·y), as a new tensor. No autograd."""
    _check(y, None, causal, "probabilities")
    if dy.shape != y.shape or dy.device != y.device:
        raise RuntimeError(
            f"grad_output has shape {tuple(dy.shape)} on {dy.device}, "
            f"but probabilities has shape {tuple(y.shape)} on {y.device}."
        )
    with torch.no_grad():
        return _backward(dy, y, scale, causal)


def forward_into_context(ctx: Any, x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
    """The body of a Function's `forward`."""
    y = scaled_softmax_forward(x, mask, scale, causal)
    ctx.scale, ctx.causal = scale, causal
    ctx.save_for_backward(y)
    return fresh(y)


def backward_from_context(ctx: Any, dy: Tensor) -> Tensor:
    """The body of its `backward`."""
    return _backward(dy, ctx.saved_tensors[0], ctx.scale, ctx.causal)


class _ScaledSoftmax(torch.autograd.Function):
    forward = staticmethod(forward_into_context)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return backward_from_context(ctx, dy), None, None, None


def scaled_softmax_torch(x: Tensor, mask: Tensor | None, scale: Scale, causal: bool) -> Tensor:
    """Differentiable to any order, and traceable."""
    scores = x.to(compute_dtype(x)) * scale
    if causal:
        future = future_mask(x)
        y = torch.where(future, 0.0, torch.where(future, float("-inf"), scores).softmax(-1))
    elif mask is not None:
        mask = mask.bool()
        y = torch.where(mask, MASKED_SCORE, scores).softmax(-1) * ~mask.all(-1, keepdim=True)
    else:
        y = scores.softmax(-1)
    return y.to(x.dtype).contiguous()


def future_mask(x: Tensor) -> Tensor:
    """True for the keys after each query, where the queries are the last of the keys."""
    queries, keys = x.shape[-2:]
    return x.new_ones((queries, keys), dtype=torch.bool).triu(keys - queries + 1)


def _backward(dy: Tensor, y: Tensor, scale: Scale, causal: bool) -> Tensor:
    if y.numel() and use_backward_kernel(dy, y):
        from apex._kernels.row_softmax.scaled_softmax import backward

        return backward(dy.contiguous(), y.contiguous(), float(scale), causal)
    probabilities = y.to(compute_dtype(y))
    products = dy * probabilities
    if causal:
        products = products.tril()
    dx = torch.addcmul(products, probabilities, products.sum(-1, keepdim=True), value=-1) * scale
    return (dx.tril() if causal else dx).to(y.dtype).contiguous()


def _check(x: Tensor, mask: Tensor | None, causal: bool, name: str = "input") -> None:
    shape = x.shape
    if not shape or not x.is_floating_point():
        raise RuntimeError(f"{name} is {x.dtype} of shape {tuple(shape)}, but softmax needs floating-point rows.")
    if causal and (len(shape) < 2 or shape[-1] != shape[-2]):
        raise RuntimeError(
            f"{name} has shape {tuple(shape)}, but the causal softmax needs as many queries as keys. "
            "Use the masked softmax with a mask of your own."
        )
    if mask is None:
        return
    if mask.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"mask has dtype {mask.dtype}, but must be bool or uint8, with 1 for a hidden key.")
    if len(shape) != 4 or mask.dim() != 4 or any(m != 1 and m != n for m, n in zip(mask.shape, shape)):
        raise RuntimeError(
            f"mask has shape {tuple(mask.shape)} and {name} {tuple(shape)}. Both must be "
            "(batch, heads, queries, keys), where any size of the mask may be 1."
        )
    if mask.device != x.device:
        raise RuntimeError(f"mask is on {mask.device}, but {name} is on {x.device}. Move it there.")
