"""Scaled dot-product attention that does not wait for cuDNN to plan each new length.

On an H100 the plans for a length take over 0.1 s. So once lengths keep changing, a small call goes to PyTorch's other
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
from apex._runtime.torch_private.operators import efficient_attention, flash_attention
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
    fits_mask = mask is None or mask.dtype in (torch.bool, query.dtype)
    if not (fits_mask and cuda.can_use_cudnn_attention(parameters)):
        return pytorchs_attention(*arguments, **options)
    # By their operators, since PyTorch's switches between kernels would act on other threads too.
    is_small = query.numel() * key.shape[2] < (SMALL if mask is None else SMALL_WITH_MASK)
    if is_small and flash_attention and cuda.can_use_flash_attention(parameters):
        result = flash_attention(query, key, value, dropout_p, is_causal, scale=options.get("scale"))[0]
    elif is_small and efficient_attention and cuda.can_use_efficient_attention(parameters):
        bias = None if mask is None else _as_bias(mask, query, key.shape[2])
        result = efficient_attention(query, key, value, bias, True, dropout_p, is_causal, scale=options.get("scale"))[0]
    elif mask is not None or (is_causal and query.shape[2] <= key.shape[2]):  # nothing else would hide the new keys
        result = _padded(*arguments, **options)
    else:
        return pytorchs_attention(*arguments, **options)
    return _in_order_of(query, result)


def _is_cudnn_first() -> bool:
    return attention_order()[:1] == (SDPBackend.CUDNN_ATTENTION.value,)


def _is_fleeting(query: Tensor, key: Tensor) -> bool:
    (_, heads, queries, size), keys = query.shape, key.shape[2]
    if queries % ROUND == keys % ROUND == 0:
        return False
    if len(planned := _planned[heads, size]) < MOST_PLANNED:
        planned.add((queries, keys))
    return (queries, keys) not in planned


def _as_bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """What the memory-efficient kernel adds to the scores. Its rows must be aligned."""
    mask = _unexpanded(mask)
    bias = query.new_full((*mask.shape[:-1], keys + -keys % 16), -torch.inf)[..., :keys]
    bias = bias.masked_fill_(mask, 0) if mask.dtype is torch.bool else bias.copy_(mask)
    return bias.expand(*query.shape[:3], keys)


def _padded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any, **options: Any) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    rows, columns = -queries % ROUND, -keys % ROUND
    if mask is not None:
        mask, hidden = _unexpanded(mask), False if mask.dtype is torch.bool else -torch.inf
        widths = (0, columns, 0, rows if mask.shape[-2] > 1 else 0)
        mask = F.pad(mask.expand(*mask.shape[:-1], keys), widths, value=hidden)
    longer = with_zeros(query, 0, rows), with_zeros(key, 0, columns), with_zeros(value, 0, columns)
    return pytorchs_attention(*longer, mask, *others, **options)[:, :, :queries]


def _unexpanded(mask: Tensor) -> Tensor:
    return mask[tuple([slice(None if stride else 1) for stride in mask.stride()])] if 0 in mask.stride() else mask


def _in_order_of(query: Tensor, result: Tensor) -> Tensor:
    """Dense, and laid out as cuDNN's result would be, since the caller may `view` it."""
    order = sorted(range(4), key=query.stride, reverse=True)
    if (ordered := result.permute(order)).is_contiguous():
        return result
    return ordered.contiguous().permute([order.index(dim) for dim in range(4)])
