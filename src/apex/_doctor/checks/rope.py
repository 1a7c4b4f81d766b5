"""Rotary embedding beside its formula."""

import torch
from torch import Tensor

from apex._doctor.checks import Pairs, both_ways
from apex.nn.functional import rotary_embedding
from apex.transformer.functional.fused_rope import fused_apply_rotary_pos_emb


def rope(device: torch.device) -> Pairs:
    angles = torch.randn(5, 1, 1, 32, device=device)
    return both_ways(
        lambda x: fused_apply_rotary_pos_emb(x, angles),
        lambda x: x * angles.cos() + torch.cat((-x[..., 16:], x[..., :16]), -1) * angles.sin(),
        torch.randn(5, 2, 4, 32, device=device),
    )


def rotary(device: torch.device) -> Pairs:
    cos, sin = torch.randn(2, 5, 32, device=device)

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        q, k = rotary_embedding(x[:, :4], x[:, 4:], cos, sin, q_weight=weight, k_weight=weight)
        assert k is not None
        return torch.cat((q, k), 1)

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        x = torch.nn.functional.rms_norm(x, (32,), weight, 1e-6)
        return x * cos + torch.cat((-x[..., 16:], x[..., :16]), -1) * sin

    return both_ways(ours, plain, torch.randn(2, 6, 5, 32, device=device), torch.randn(32, device=device))


CHECKS = {"rotary embedding": rope, "rotary embedding with norm": rotary}
