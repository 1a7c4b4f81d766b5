"""The passes of cross entropy over one shard of the classes. The caller merges the shards' row statistics."""

import math

import torch
from torch import Tensor

from apex._ops.cross_entropy import _backward_torch, _forward_torch
from apex._runtime.gate import use_kernel


def shard_statistics(logits: Tensor, labels: Tensor, smoothed: bool) -> Tensor:
    """Four values for each row of `logits`, as (4, rows). `labels` count from the shard's first class.

    They are the maximum; log Σ exp(x − maximum); the label's logit, or 0 if it lies in another shard; and, if
    `smoothed`, minus the mean of the shard's own log-softmax.
    """
    nearest = labels.clamp(0, logits.shape[1] - 1)
    if logits.numel() and use_kernel(logits, nearest):
        import apex._kernels.row_softmax.cross_entropy as kernels

        spreads, tops, log_totals = kernels.forward(logits, nearest, float(smoothed), None, False)
    else:
        spreads, tops, log_totals = _forward_torch(logits, nearest, float(smoothed), None)
    picked = torch.where(labels == nearest, logits.gather(1, nearest[:, None])[:, 0], 0.0)
    log_totals = torch.where(tops == -math.inf, -math.inf, log_totals)  # a shard whose classes are all masked
    return torch.stack([tops, log_totals, picked.to(tops.dtype), spreads])


def shard_gradient(
    dlosses: Tensor, logits: Tensor, labels: Tensor, tops: Tensor, log_totals: Tensor, smoothing: float, shards: int
) -> Tensor:
    """dlosses · (softmax − targets) on this shard, from the `tops` and `log_totals` of whole rows."""
    # The unsharded formula has targets that add up to 1. Here they add up to `share`, so that is factored out.
    share = 1.0 - smoothing + smoothing / shards
    arguments = (dlosses * share, logits, labels, tops, log_totals + math.log(share), smoothing / shards / share, None)
    if logits.numel() and use_kernel(logits, labels, dlosses):
        import apex._kernels.row_softmax.cross_entropy as kernels

        return kernels.backward(*arguments)
    return _backward_torch(*arguments)
