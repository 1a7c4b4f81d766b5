"""Rotary position embedding in PyTorch operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.rope.layouts import Layout
from apex._runtime.precision import autocast_off, compute_dtype


def rope_torch(x: Tensor, layout: Layout, adjoint: bool) -> Tensor:
    with autocast_off(x):
        if layout.kind == "image":
            return _rotate_image(x, layout, adjoint).contiguous()
        cos, sin, bounds, _ = layout.tables
        if bounds is not None:
            cos = _angles_of_tokens(cos, bounds, x.shape[0])
        y = _rotate(x, cos, sin, adjoint)
    return y.transpose(0, 1).contiguous().transpose(0, 1) if layout.transposed else y.contiguous()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor | None, adjoint: bool) -> Tensor:
    dtype, half = compute_dtype(x), cos.shape[-1] // 2
    if sin is None:
        angles = cos.to(compute_dtype(x, cos))
        cos, sin = angles.cos(), angles.sin()
    cos, sin = cos.to(dtype), sin.to(dtype)
    sin_u, sin_v = (-sin[..., half:], -sin[..., :half]) if adjoint else (sin[..., :half], sin[..., half:])
    u, v, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    u, v = u.to(dtype), v.to(dtype)
    turned = (torch.addcmul(u * cos[..., :half], v, -sin_u), torch.addcmul(v * cos[..., half:], u, sin_v))
    return torch.cat((turned[0].to(x.dtype), turned[1].to(x.dtype), rest), -1)


def _rotate_image(x: Tensor, layout: Layout, adjoint: bool) -> Tensor:
    (cos_h, sin_h, cos_w, sin_w), (height, width) = layout.tables, layout.image_size
    by_row, by_column = x.reshape(x.shape[0], height, width, *x.shape[2:]).tensor_split(2, -1)
    by_row = _rotate(by_row, cos_h[:, :height, None], sin_h[:, :height, None], adjoint)
    by_column = _rotate(by_column, cos_w[:, None, :width], sin_w[:, None, :width], adjoint)
    return torch.cat((by_row.flatten(1, 2), by_column.flatten(1, 2)), -1)


def _angles_of_tokens(angles: Tensor, bounds: Tensor, tokens: int) -> Tensor:
    """As in the kernel: position 0 for tokens outside every sequence, and NaN past the table's end."""
    token, bounds = torch.arange(tokens, device=bounds.device), bounds.long().contiguous()
    sequence = (torch.searchsorted(bounds, token, right=True) - 1).clamp(min=0)
    position = torch.where(token < bounds[-1:], token - bounds[sequence], 0)
    table = F.pad(angles[:tokens, 0], (0, 0, 0, 0, 0, 1), value=float("nan"))
    return table[position.clamp(0, table.shape[0] - 1)]
