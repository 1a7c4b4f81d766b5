"""Rotary embedding beside its formula."""

import torch
from torch import Tensor

from apex.transformer.functional.fused_rope import fused_apply_rotary_pos_emb


def rope(device: torch.device) -> list[tuple[Tensor, Tensor]]:
    x, angles = torch.randn(5, 2, 4, 32, device=device, requires_grad=True), torch.randn(5, 1, 1, 32, device=device)
    got, dy = fused_apply_rotary_pos_emb(x, angles), torch.randn_like(x)
    wanted = x * angles.cos() + torch.cat((-x[..., 16:], x[..., :16]), -1) * angles.sin()
    return [(got, wanted), *zip(torch.autograd.grad(got, x, dy), torch.autograd.grad(wanted, x, dy))]


CHECKS = {"rotary embedding": rope}
