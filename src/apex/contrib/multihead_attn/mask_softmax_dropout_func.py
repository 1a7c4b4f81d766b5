"""The middle of attention, for callers who compute the scores themselves."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.attention import check_dropout, check_mask
from apex._runtime.operands import check_floating, follow_autocast
from apex._runtime.precision import autocast_off, compute_dtype

__all__ = ["fast_mask_softmax_dropout_func"]


def fast_mask_softmax_dropout_func(
    is_training: bool, heads: int, inputs: Tensor, pad_mask: Tensor | None, mask_additive: bool, dropout_prob: float
) -> Tensor:
    """dropout(softmax(scores)) over the keys, for `inputs` of (batch·heads, queries, keys). Follows autocast.

    `pad_mask` is (batch, keys): non-zero hides a key or, with `mask_additive`, it is added. It gets no gradient.
    A sample with every key hidden gives zeros.
    """
    if inputs.dim() != 3 or heads < 1 or inputs.shape[0] % heads:
        raise RuntimeError(
            f"inputs has shape {tuple(inputs.shape)}, but it needs (batch·{heads} heads, queries, keys)."
        )
    check_floating("inputs", inputs)
    check_dropout("dropout_prob", dropout_prob)
    if pad_mask is not None:
        check_mask("pad_mask", pad_mask, mask_additive, inputs, (inputs.shape[0] // heads, inputs.shape[2]), "batch")
    scores = follow_autocast(inputs)
    with autocast_off(scores):
        if pad_mask is None:
            return F.dropout(scores.softmax(2), dropout_prob, bool(is_training))
        mask = pad_mask.detach().repeat_interleave(heads, 0)[:, None]
        hidden = mask.isneginf() if mask_additive else mask.bool()
        blind = hidden.all(2, keepdim=True)  # such rows go through the softmax unmasked, which keeps NaN out
        if mask_additive:
            masked = scores + mask.to(compute_dtype(scores)).masked_fill(blind, 0)
        else:
            masked = scores.masked_fill(hidden & ~blind, -torch.inf)
        return F.dropout(masked.softmax(2).to(scores.dtype).masked_fill(blind, 0), dropout_prob, bool(is_training))
