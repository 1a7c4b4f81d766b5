import torch

from apex.transformer.functional import fused_rope

WIDE = ["elementwise.rope._rope"]


def run():
    x, table = torch.empty(6, 8, 32, 128, dtype=torch.bfloat16, requires_grad=True), torch.empty(6, 1, 1, 128)
    fused_rope.fused_apply_rotary_pos_emb(x, table)
    fused_rope.fused_apply_rotary_pos_emb_cached(x[..., :72], table[..., :32], table[..., :32], True)
    fused_rope.fused_apply_rotary_pos_emb_thd(x[:, 0, :8], torch.tensor([0, 2, 6], dtype=torch.int32), table)
    fused_rope.fused_apply_rotary_pos_emb_2d(x, 2, 4, *[torch.empty(1, 4, 1, 64)] * 4)
