"""Rotary embedding beside its formula."""

import torch

from apex._doctor.checks import Pairs, both_ways
from apex.transformer.functional.fused_rope import fused_apply_rotary_pos_emb


def rope(device: torch.device) -> Pairs:
    angles = torch.randn(5, 1, 1, 32, device=device)
    return both_ways(
        lambda x: fused_apply_rotary_pos_emb(x, angles),
        lambda x: x * angles.cos() + torch.cat((-x[..., 16:], x[..., :16]), -1) * angles.sin(),
        torch.randn(5, 2, 4, 32, device=device),
    )


CHECKS = {"rotary embedding": rope}
