"""Attention on PyTorch's fused kernels, over batches and over packed sequences."""

from apex._ops.attention.batched import attend, check_dropout
from apex._ops.attention.masks import Mask, check_mask, combine_masks
from apex._ops.attention.packed import packed_attention

__all__ = ["Mask", "attend", "check_dropout", "check_mask", "combine_masks", "packed_attention"]
