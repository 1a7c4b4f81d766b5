"""Self-attention over sequences packed end to end: its checks, and the cases that need no offsets on the device."""

import itertools

import torch
from torch import Tensor

from apex._ops.attention.batched import check_dropout, pad_heads
from apex._ops.attention.packed_flash import PACKED_ATTENTION
from apex._ops.attention.packed_twin import attend_by_lengths
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.operands import check_floating
from apex._runtime.precision import autocast_off
from apex._runtime.torch_private import is_plain_eager, materialised


def packed_attention(qkv: Tensor, offsets: Tensor, dropout: float, longest: int) -> Tensor:
    """(total, heads, d) from qkv (total, 3, heads, d). Sequence b is rows offsets[b] to offsets[b + 1] − 1.

    Later rows give 0. Offsets in the host's memory are checked and `longest` is not needed. Others are never read
    back: if they are not valid, or a sequence is longer than `longest`, the whole output is NaN.
    """
    check_packed(qkv, offsets, dropout)
    head_dim = qkv.shape[3]
    eager = type(qkv) in PLAIN_TYPES and is_plain_eager()
    lengths, longest = known_lengths(qkv, offsets, longest, eager)
    if is_all_zero(qkv, offsets, dropout):
        return qkv[:, 2].masked_fill(qkv.new_ones((), dtype=torch.bool), 0)
    qkv, scale = materialised(qkv), head_dim**-0.5
    with autocast_off(qkv):
        if lengths is not None and not qkv.is_cuda:
            return attend_by_lengths(qkv, lengths, dropout, scale)
        # What PyTorch's choice of a kernel depends on, besides the arguments.
        state = (torch.backends.cuda.flash_sdp_enabled(), torch.is_grad_enabled()) if eager else ()
        out = PACKED_ATTENTION(widened(qkv), offsets.to(qkv.device), longest, float(dropout), scale, *state)
    return narrowed(out, head_dim)


def known_lengths(qkv: Tensor, offsets: Tensor, longest: int, eager: bool) -> tuple[list[int] | None, int]:
    """The checked lengths, if the host can read them, and a bound on them."""
    total, lengths = qkv.shape[0], None
    if eager and offsets.is_cpu:
        lengths = _lengths(offsets, total)
        longest = max(lengths, default=0)
    return lengths, min(int(longest), total) if longest > 0 else total


def is_all_zero(qkv: Tensor, offsets: Tensor, dropout: float) -> bool:
    return not qkv.numel() or offsets.shape[0] == 1 or dropout == 1


def widened(x: Tensor) -> Tensor:
    return (pad_heads(x) if x.is_cuda and x.shape[-1] % 8 else x).contiguous()


def narrowed(x: Tensor, head_dim: int) -> Tensor:
    return x[..., :head_dim].contiguous() if x.shape[-1] != head_dim else x


def _lengths(offsets: Tensor, total: int) -> list[int]:
    values = offsets.tolist()
    lengths = [end - start for start, end in itertools.pairwise(values)]
    if values[0] != 0:
        raise RuntimeError(f"cu_seqlens starts at {values[0]}. It holds cumulative lengths, from 0.")
    if min(lengths, default=0) < 0:
        at = lengths.index(min(lengths))
        raise RuntimeError(f"cu_seqlens falls from {values[at]} to {values[at + 1]}. It holds cumulative lengths.")
    if values[-1] > total:
        raise RuntimeError(f"cu_seqlens ends at {values[-1]}, but qkv has only {total} rows.")
    return lengths


def check_packed(qkv: Tensor, offsets: Tensor, dropout: float) -> None:
    if qkv.dim() != 4 or qkv.shape[1] != 3:
        raise RuntimeError(f"qkv has shape {tuple(qkv.shape)}, but it needs (total, 3, heads, head size).")
    check_floating("qkv", qkv)
    if offsets.dim() != 1 or not offsets.shape[0] or offsets.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"cu_seqlens is {offsets.dtype} of shape {tuple(offsets.shape)}, but it needs int32 of shape (batch + 1,)."
        )
    check_dropout("p_dropout", dropout)
