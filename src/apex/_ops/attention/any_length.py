"""Scaled dot-product attention that does not wait for cuDNN to plan each new length.

On an H100 a plan takes 0.2 s, and 2 s with a mask. So once lengths keep changing, a small call goes to PyTorch's other
fused kernels, which need no plan, and a large one is padded to a length that recurs.
"""

import collections
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from apex._runtime.operands import follow_autocast, with_zeros
from apex._runtime.torch_private import is_plain_eager
from apex._runtime.torch_private.shortcuts import attention_order

ROUND = 128  # multiples of this are few enough to have a plan each
MOST_PLANNED = 4  # other lengths, for each count and size of heads
# Scores times the size of a head. Below it, the slower kernels cost the device less than padding costs the host.
SMALL, SMALL_WITH_MASK = 2**35, 2**32

# The first to come stay for good: a checkpoint's second pass must get the same kernel, and with it the same dropout.
_planned: dict[tuple[int, int], set[tuple[int, int]]] = collections.defaultdict(set)

pytorchs_attention = F.scaled_dot_product_attention


def attention_at_any_length(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """`F.scaled_dot_product_attention`, with its arguments."""
    is_plain = is_plain_eager() and type(query) is Tensor and query.dim() == key.dim() == 4
    if not (is_plain and query.is_cuda and _is_fleeting(query, key) and _is_cudnn_first()):
        return pytorchs_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    query, key, value = map(follow_autocast, (query, key, value))
    mask = None if attn_mask is None else follow_autocast(attn_mask)
    arguments = (query, key, value, mask, dropout_p, is_causal)
    parameters = cuda.SDPAParams(*arguments, options.get("enable_gqa", False))
    if cuda.can_use_cudnn_attention(parameters):
        is_small = query.numel() * key.shape[2] < (SMALL if mask is None else SMALL_WITH_MASK)
        if is_small and (cuda.can_use_flash_attention(parameters) or cuda.can_use_efficient_attention(parameters)):
            return _without_cudnn(*arguments, **options)
        if mask is not None or (is_causal and query.shape[2] <= key.shape[2]):  # nothing else would hide the new keys
            return _padded(*arguments, **options)
    return pytorchs_attention(*arguments, **options)


def _is_cudnn_first() -> bool:
    return attention_order()[:1] == (SDPBackend.CUDNN_ATTENTION.value,)


def _is_fleeting(query: Tensor, key: Tensor) -> bool:
    (_, heads, queries, size), keys = query.shape, key.shape[2]
    if queries % ROUND == keys % ROUND == 0:
        return False
    if len(planned := _planned[heads, size]) < MOST_PLANNED:
        planned.add((queries, keys))
    return (queries, keys) not in planned


def _without_cudnn(*arguments: Any, **options: Any) -> Tensor:
    cuda.enable_cudnn_sdp(False)
    try:
        return pytorchs_attention(*arguments, **options)
    finally:
        cuda.enable_cudnn_sdp(True)


def _padded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any, **options: Any) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    rows, columns = -queries % ROUND, -keys % ROUND
    if mask is not None:
        mask = mask[tuple([slice(None if stride else 1) for stride in mask.stride()])]  # not to copy what is expanded
        mask = mask.expand(*mask.shape[:-1], keys)
        hidden = False if mask.dtype is torch.bool else -torch.inf
        mask = F.pad(mask, (0, columns, 0, rows if mask.shape[-2] > 1 else 0), value=hidden)
    longer = with_zeros(query, 0, rows), with_zeros(key, 0, columns), with_zeros(value, 0, columns)
    result = pytorchs_attention(*longer, mask, *others, **options)[:, :, :queries]
    return result.transpose(1, 2).contiguous().transpose(1, 2)  # as the fused kernels lay it out
