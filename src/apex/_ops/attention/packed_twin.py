"""Attention over packed sequences in PyTorch operators."""

import itertools
from typing import Literal

import torch
from torch import Tensor

from apex._ops.attention.batched import attend
from apex._runtime.torch_private import operators as private_operators

Engine = Literal["flash", "efficient", "padded"]


def attend_by_lengths(qkv: Tensor, lengths: list[int], dropout: float, scale: float) -> Tensor:
    """For lengths that the host knows. Neighbours of equal length form one batch, and nothing is padded."""
    runs = [(length, len(list(run))) for length, run in itertools.groupby(filter(None, lengths))] or [(0, 1)]
    *pieces, surplus = qkv.contiguous().split([length * count for length, count in runs] + [len(qkv) - sum(lengths)])
    outputs = [
        _attend_batch(piece.unflatten(0, (count, length)), None, dropout, scale)
        for piece, (length, count) in zip(pieces, runs)
    ]
    return torch.cat([*outputs, torch.zeros_like(surplus[:, 0])])


def attend_by_offsets(qkv: Tensor, given: Tensor, longest: int, dropout: float, scale: float, engine: Engine) -> Tensor:
    """For offsets that only the device knows. If they are not valid, no row is touched and the output is NaN."""
    offsets, filler = vet_offsets(given, qkv.shape[0], longest)
    used = used_rows(qkv, offsets)
    qkv = torch.where(used[..., None], qkv, 0)  # for the gradient, whose surplus rows the kernels leave unwritten
    q, k, v = qkv.unbind(1)
    if engine == "flash":
        out = private_operators.packed_flash_forward(q, k, v, offsets, longest, dropout, scale)[0]
    elif engine == "efficient":
        out = private_operators.packed_efficient_attention(q, k, v, offsets, longest, scale)
    else:
        out = _attend_padded(qkv, offsets.long(), longest, dropout, scale)
    return torch.where(used, out, filler.to(out.dtype))


def vet_offsets(given: Tensor, total: int, longest: int) -> tuple[Tensor, Tensor]:
    """int32 offsets that are safe to follow, and the value for rows past them: 0, or NaN if `given` is not valid."""
    lengths = given[1:] - given[:-1]
    valid = (given[0] == 0) & (given[-1] <= total) & ((given[1:] >= given[:-1]) & (lengths <= longest)).all()
    return (given * valid).int(), torch.where(valid, 0.0, torch.nan)


def used_rows(x: Tensor, offsets: Tensor) -> Tensor:
    """Whether each row belongs to a sequence, as (total, 1, 1)."""
    return (torch.arange(x.shape[0], device=x.device) < offsets[-1])[:, None, None]


def _attend_padded(qkv: Tensor, offsets: Tensor, longest: int, dropout: float, scale: float) -> Tensor:
    """Pads each sequence to `longest`, so that no shape depends on the offsets."""
    total, batch = qkv.shape[0], offsets.shape[0] - 1
    positions = torch.arange(longest, device=qkv.device)
    sources = offsets[:-1, None] + positions
    inside = sources < offsets[1:, None]
    padded = qkv.index_select(0, sources.clamp(max=total - 1).flatten()).unflatten(0, (batch, longest))
    padded = torch.where(inside[..., None, None, None], padded, 0)  # a neighbour's NaN would get past the mask
    keep = inside | (positions == 0)  # an empty sequence needs a key too
    out = _attend_batch(padded, keep[:, None, None], dropout, scale)
    rows = torch.arange(total, device=qkv.device)
    # Not in offsets[1:], since PyTorch 2.11 compiles a search in a slice as one from the tensor's start.
    sequence = (torch.searchsorted(offsets, rows, right=True) - 1).clamp(max=batch - 1)
    return out.index_select(0, sequence * longest + (rows - offsets[sequence]).clamp(max=longest - 1))


def _attend_batch(qkv: Tensor, mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    """(batch·length, heads, d) from (batch, length, 3, heads, d)."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    return attend(q, k, v, mask, dropout, scale).transpose(1, 2).flatten(0, 1)
