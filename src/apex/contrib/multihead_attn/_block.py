"""The computation behind the attention modules and functions, on (time, batch, features) tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from apex._ops.attention import Mask, attend, combine_masks
from apex._runtime.operands import check_alike, follow_autocast
from apex.normalization.fused_layer_norm import fused_layer_norm_affine

NORM_EPS = 1e-5

Norm = Callable[[Tensor], Tensor]


class Projection(NamedTuple):
    """A linear layer that gives `parts` of q, k and v. Within the weight, they alternate head by head."""

    weight: Tensor
    bias: Tensor | None = None
    parts: int = 1


def attention_block(
    query: Tensor,
    key: Tensor | None,
    projections: Sequence[Projection],
    norm: Norm | None,
    heads: int,
    scale: float,
    padding: Mask,
    time: Mask,
    dropout: float,
) -> Tensor:
    """attention(query), or with a `norm`, query + dropout(attention(norm(query))). Follows autocast.

    The first projection reads the query, and the last is the output's. Those between read `key`, which only
    self-attention goes without: its keys and values have no projection together.
    """
    first, *others, last = projections
    if key is None and any(other.parts > 1 for other in others):
        raise TypeError("key is None, but keys and values both come from it. Pass the encoder's output.")
    query = _accepted("query", query, last.weight)
    x = query if norm is None else norm(query)
    key = x if key is None else _accepted("key", key, last.weight)
    if key.shape[1] != query.shape[1]:
        raise RuntimeError(
            f"key has a batch of {key.shape[1]}, but query of {query.shape[1]}. Both are (time, batch, embed_dim)."
        )
    q, k, v = _projected(x, first, heads) + [part for other in others for part in _projected(key, other, heads)]
    mixed = attend(q, k, v, combine_masks(q, k, padding, time), dropout, scale)
    out = F.linear(mixed.permute(2, 0, 1, 3).contiguous().flatten(2), last.weight, last.bias)
    return out if norm is None else query + F.dropout(out, dropout)


def normalised(gain: Tensor | None, shift: Tensor | None, query: Tensor) -> Tensor:
    return fused_layer_norm_affine(query, gain, shift, query.shape[2:], NORM_EPS)


def _accepted(name: str, x: Tensor, out_weight: Tensor) -> Tensor:
    """Check an input, and cast it as autocast asks."""
    if x.dim() != 3 or x.shape[2] != out_weight.shape[1]:
        raise RuntimeError(f"{name} has shape {tuple(x.shape)}, but it needs (time, batch, {out_weight.shape[1]}).")
    check_alike("out_proj_weight", out_weight, x)
    return follow_autocast(x)


def _projected(x: Tensor, projection: Projection, heads: int) -> list[Tensor]:
    """Each part as (batch, heads, time, head size)."""
    weight, bias, parts = projection
    by_head = F.linear(x.contiguous(), weight, bias).unflatten(2, (heads, weight.shape[0] // heads))
    return [part.permute(1, 2, 0, 3) for part in (by_head.chunk(parts, 3) if parts > 1 else [by_head])]
