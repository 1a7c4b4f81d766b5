"""Apex's masks, in which non-zero hides a key, checked and turned into PyTorch's."""

import torch
from torch import Tensor

from apex._runtime.operands import check_device


def combine_masks(q: Tensor, k: Tensor, padding: Tensor | None, additive: bool, time: Tensor | None) -> Tensor | None:
    """The mask for `attend`, from a (batch, keys) `padding` mask and a (queries, keys) `time` mask."""
    mask = None
    if padding is not None:
        check_padding_mask("key_padding_mask", padding, additive, q, (q.shape[0], k.shape[2]))
        mask = (padding.to(q.dtype) if additive else padding.logical_not()).contiguous()[:, None, None]
    if time is not None:
        _check_mask("attn_mask", time, q, (q.shape[2], k.shape[2]), "queries")
        keep = time.logical_not().contiguous()[None, None]
        mask = keep if mask is None else torch.where(keep, mask, -torch.inf) if additive else keep & mask
    return mask


def check_padding_mask(name: str, mask: Tensor, additive: bool, x: Tensor, shape: tuple[int, int]) -> None:
    _check_mask(name, mask, x, shape, "batch")
    if additive and not mask.is_floating_point():
        raise RuntimeError(
            f"{name} has dtype {mask.dtype}, but with mask_additive=True it is added to the scores. "
            "Pass a floating-point mask, or mask_additive=False."
        )


def _check_mask(name: str, mask: Tensor, x: Tensor, shape: tuple[int, int], rows: str) -> None:
    if mask.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(mask.shape)}, but it needs ({rows}, keys) = {shape}.")
    check_device(name, mask, x)
