"""The rotary embedding of one of q and k in PyTorch operators. The work is done in the order of its memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops.rotary.settings import Settings
from apex._runtime.precision import compute_dtype


def rotary_torch(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, order: Sequence[int], settings: Settings
) -> Tensor:
    dtype = compute_dtype(x, weight, cos, sin)
    x = x.permute(*order).to(dtype)
    if settings.eps is not None:
        x = x * _rstd(x, settings.eps)
        if weight is not None:
            x = x * _gain(weight, dtype, settings)
    return _laid_out(_turn(x, cos, sin, order, settings, adjoint=False), order, settings.output_dtype)


def rotary_backward_torch(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    order: Sequence[int],
    input_dtype: torch.dtype,
    settings: Settings,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of x and the weight, themselves differentiable. Without a norm, x is not needed."""
    dtype = torch.promote_types(compute_dtype(weight, cos, sin), input_dtype)
    grad, dweight = _turn(grad.permute(*order).to(dtype), cos, sin, order, settings, adjoint=True), None
    if x is not None and settings.eps is not None:
        x = x.permute(*order).to(dtype)
        rstd = _rstd(x, settings.eps)
        normalised = x * rstd
        if weight is not None:
            dweight = (grad * normalised).sum((0, 1, 2)).to(weight.dtype)
            grad = grad * _gain(weight, dtype, settings)
        grad = (grad - normalised * (grad * normalised).mean(-1, keepdim=True)) * rstd
    return _laid_out(grad, order, input_dtype), dweight


def _turn(x: Tensor, cos: Tensor, sin: Tensor, order: Sequence[int], settings: Settings, adjoint: bool) -> Tensor:
    cos, sin = (_broadcastable(table, settings.heads_dim).permute(*order).to(x.dtype) for table in (cos, sin))
    turned = cos.shape[-1]
    is_partial = turned != x.shape[-1]
    part = x[..., :turned] if is_partial else x
    if adjoint:
        y = part * cos - _rotate(part * sin, settings.interleaved)
    else:
        y = part * cos + _rotate(part, settings.interleaved) * sin
    return torch.cat((y, x[..., turned:]), -1) if is_partial else y


def _rotate(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def _broadcastable(table: Tensor, heads_dim: int) -> Tensor:
    table = table[None] if table.dim() == 2 else table
    return table.unsqueeze(heads_dim) if table.dim() == 3 else table


def _rstd(x: Tensor, eps: float) -> Tensor:
    return ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


def _gain(weight: Tensor, dtype: torch.dtype, settings: Settings) -> Tensor:
    return weight.to(dtype) + 1 if settings.one_plus else weight.to(dtype)


def _laid_out(y: Tensor, order: Sequence[int], dtype: torch.dtype) -> Tensor:
    return y.to(dtype).contiguous().permute([order.index(dim) for dim in range(4)])
