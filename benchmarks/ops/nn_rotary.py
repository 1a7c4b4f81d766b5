"""Rotary embedding of q and k, forward and backward, beside its floor and its peers.

Times are microseconds. The floor is the least bytes over the card's copy bandwidth. Liger overwrites its inputs and
their gradients, so it moves fewer bytes when only a part of a head turns.
"""

import torch

from apex.nn import RotaryEmbedding
from apex.nn.functional import rotary_embedding
from benchmarks.harness.results import Results, record
from benchmarks.harness.timing import randn
from benchmarks.ops.side_by_side import near_the_floor
from benchmarks.ops.speed import IMPLEMENTATIONS

TARGET, EPS = 1.10, 1e-6
# the kind, the batch, the length, the heads of q and of k, their features, and how many of those turn
CASES = [
    ("halves", 4, 2048, 32, 8, 64, 64),
    ("halves", 2, 4096, 32, 8, 128, 128),
    ("norm", 4, 2048, 16, 8, 128, 128),
    ("interleaved", 2, 4096, 32, 8, 128, 128),
    ("partial", 2, 4096, 32, 8, 128, 64),
]


def plain(x, cos, sin, weight, interleaved):
    """As transformers' models have it."""
    if weight is not None:
        wide = x.float()
        x = weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)
    turned = cos.shape[-1]
    part = x if turned == x.shape[-1] else x[..., :turned]
    if interleaved:
        rotated = torch.stack((-part[..., 1::2], part[..., ::2]), -1).flatten(-2)
    else:
        rotated = torch.cat((-part[..., turned // 2 :], part[..., : turned // 2]), -1)
    y = part * cos[:, None] + rotated * sin[:, None]
    return y if part is x else torch.cat((y, x[..., turned:]), -1)


def function_of(impl, interleaved):
    def ours(q, k, cos, sin, q_weight=None, k_weight=None):
        return rotary_embedding(q, k, cos, sin, interleaved=interleaved, q_weight=q_weight, k_weight=k_weight, eps=EPS)

    def eager(q, k, cos, sin, q_weight=None, k_weight=None):
        return plain(q, cos, sin, q_weight, interleaved), plain(k, cos, sin, k_weight, interleaved)

    if impl == "compile":
        return torch.compile(eager, dynamic=False)
    if impl != "liger":
        return {"apex": ours, "torch": eager}[impl]
    from liger_kernel.transformers.functional import liger_rms_norm
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    def liger(q, k, cos, sin, *weights):
        if weights:  # before the transpose, or it would copy
            q, k = (liger_rms_norm(x.transpose(1, 2), w, EPS).transpose(1, 2) for x, w in zip((q, k), weights))
        return liger_rotary_pos_emb(q, k, cos, sin)

    return None if interleaved else liger


def rotary(impl, kind, batch, length, q_heads, k_heads, width, turned):
    """The step, and its least bytes."""
    interleaved = kind == "interleaved"
    if not (function := function_of(impl, interleaved)):
        return None
    q, k = (randn(batch, length, heads, width).transpose(1, 2).requires_grad_() for heads in (q_heads, k_heads))
    weights = [randn(width).requires_grad_() for _ in range(2 * (kind == "norm"))]
    layer = RotaryEmbedding(width, rotary_dim=turned, interleaved=interleaved)
    cos, sin = (table.to(q.dtype) for table in layer.tables(torch.arange(length, device=q.device)[None]))
    grads = torch.randn_like(q), torch.randn_like(k)
    size = (5 if weights else 4) * (q.nbytes + k.nbytes) + 2 * (cos.nbytes + sin.nbytes)
    return lambda: torch.autograd.grad(function(q, k, cos, sin, *weights), (q, k, *weights), grads), size


def main(results: Results, impls: list[str]) -> None:
    cases = {"{}, {} {} tokens, {} + {} heads of {}".format(*case): (rotary, *case) for case in CASES}
    near_the_floor(results, cases, impls, TARGET)


if __name__ == "__main__":
    record(main, peers=["liger-kernel"], impls=IMPLEMENTATIONS)
