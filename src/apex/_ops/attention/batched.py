"""Attention over (batch, heads, length, d) tensors, in memory that is linear in the length."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from apex._ops.attention.any_length import attention_at_any_length
from apex._runtime.torch_private import is_plain_eager

# Where PyTorch has no fused kernel, the scores of this many queries exist at a time.
QUERY_CHUNK = 256


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    """dropout(softmax(q·kᵀ·scale))·v. `mask` is 4-D and broadcasts: True keeps a key, and floats are added."""
    if not (q.numel() and k.numel()):
        return q @ k.mT @ v  # empty or zero, and connected to all three
    if dropout == 1:  # the fused kernels refuse it
        return attend(q, k, v, mask, 0.0, scale) * 0
    head_dim = q.shape[-1]
    if q.is_cuda and head_dim % 8:
        return attend(pad_heads(q), pad_heads(k), pad_heads(v), mask, dropout, scale)[..., :head_dim]
    if not (_stores_scores(q, mask, dropout) and is_plain_eager() and q.shape[2] > QUERY_CHUNK):
        return _attend(q, k, v, mask, dropout, scale)
    chunks = q.split(QUERY_CHUNK, 2)
    masks = [mask] * len(chunks) if mask is None or mask.shape[2] == 1 else mask.split(QUERY_CHUNK, 2)
    parts = [
        checkpoint(_attend, chunk, k, v, m, dropout, scale, use_reentrant=False) for chunk, m in zip(chunks, masks)
    ]
    return torch.cat(parts, 2)


def pad_heads(x: Tensor) -> Tensor:
    """Widen the heads with zeros, which change no score, to the multiple of 8 that the GPU's kernels need."""
    return F.pad(x, (0, -x.shape[-1] % 8))


def aligned(x: Tensor) -> Tensor:
    """PyTorch's kernels read 16 bytes at a time. A view that starts in between would kill the GPU's context."""
    return x.clone() if x.is_cuda and not torch.compiler.is_compiling() and x.storage_offset() * x.itemsize % 16 else x


def check_dropout(name: str, probability: float) -> None:
    if not 0 <= probability <= 1:
        raise ValueError(f"{name} is {probability}, but a probability lies between 0 and 1.")


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    mask = None if mask is None else aligned(mask)
    out = attention_at_any_length(aligned(q), aligned(k), aligned(v), mask, dropout, scale=scale)
    if out.is_cuda and out.requires_grad and is_plain_eager():
        out.register_hook(lambda grad: None if grad is None else aligned(grad))
    return out


def _stores_scores(q: Tensor, mask: Tensor | None, dropout: float) -> bool:
    if mask is not None and mask.requires_grad:
        return True
    return q.dtype == torch.float64 if q.is_cuda else dropout > 0
