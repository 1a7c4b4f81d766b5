"""Apex's masks, in which non-zero hides a key, checked and turned into PyTorch's."""

from typing import NamedTuple

import torch
from torch import Tensor

from apex._runtime.operands import check_device


class Mask(NamedTuple):
    """Non-zero `values` hide keys, unless they are `additive`: added to the scores."""

    values: Tensor | None = None
    additive: bool = False


def combine_masks(q: Tensor, k: Tensor, padding: Mask, time: Mask) -> Tensor | None:
    """The mask for `attend`, from a (batch, keys) `padding` mask and a (queries, keys) `time` mask."""
    mask = None
    if padding.values is not None:
        check_mask("key_padding_mask", padding.values, padding.additive, q, (q.shape[0], k.shape[2]), "batch")
        mask = _converted(padding.values, padding.additive, q)[:, None, None]
    if time.values is not None:
        check_mask("attn_mask", time.values, time.additive, q, (q.shape[2], k.shape[2]), "queries")
        other = _converted(time.values, time.additive, q)[None, None]
        mask = other if mask is None else mask + other
    return mask


def check_mask(name: str, mask: Tensor, additive: bool, x: Tensor, shape: tuple[int, int], rows: str) -> None:
    if mask.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(mask.shape)}, but it needs ({rows}, keys) = {shape}.")
    check_device(name, mask, x)
    if additive and not mask.is_floating_point():
        raise RuntimeError(
            f"{name} has dtype {mask.dtype}, but with mask_additive=True it is added to the scores. "
            "Pass a floating-point mask, or mask_additive=False."
        )


def _converted(mask: Tensor, additive: bool, q: Tensor) -> Tensor:
    """What is added to the scores. Given booleans, cuDNN would show every key to a query that may see none."""
    if additive:
        return mask.to(q.dtype).contiguous()
    return q.new_zeros(mask.shape).masked_fill(mask.bool(), -torch.inf)
