"""Cross entropy of logits whose classes are cut over the tensor group."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.cross_entropy import cross_entropy
from apex._ops.cross_entropy_shard import shard_gradient, shard_statistics
from apex._runtime.operands import check_device, check_floating
from apex._runtime.precision import autocast_off
from apex.transformer import parallel_state
from apex.transformer._collectives import gather_rows
from apex.transformer.tensor_parallel.mappings import (
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The loss at each position, in the dtype of the logits and the same on every rank.

    The logits are this rank's (..., K / T), and `target` holds ids (...) in the whole vocabulary of K. The true
    class has the weight 1 − `label_smoothing`, and the other K − 1 share the rest. An id outside the vocabulary has
    no loss and no gradient.
    """
    logits, shards = vocab_parallel_logits, parallel_state.get_tensor_model_parallel_world_size()
    _check(logits, target, label_smoothing, shards)
    classes = logits.shape[-1] * shards
    # From here on as in PyTorch, where all K classes share the smoothing.
    smoothing = label_smoothing * classes / (classes - 1) if label_smoothing else 0.0
    rows, labels = logits.reshape(-1, logits.shape[-1]), target.reshape(-1).long()
    if shards == 1 and smoothing <= 1.0:
        losses = cross_entropy(rows, labels, smoothing, -1)
    else:
        losses = _ShardedCrossEntropy.apply(rows, labels, smoothing, shards)
    return losses.to(logits.dtype).view(target.shape)


class _ShardedCrossEntropy(torch.autograd.Function):
    """One collective, of four numbers a row. It keeps the logits as they came, and no softmax."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, smoothing: float, shards: int) -> Tensor:
        width = logits.shape[1]
        counted = (labels >= 0) & (labels < width * shards)
        labels = labels - parallel_state.get_tensor_model_parallel_rank() * width
        with autocast_off(logits):
            own = shard_statistics(logits, labels, bool(smoothing))[None]
            shard_tops, shard_log_totals, picked, spreads = (gather_rows(own).get() if shards > 1 else own).unbind(1)
            tops = shard_tops.amax(0)
            log_masses = (shard_tops - tops) + shard_log_totals
            log_totals = log_masses.logsumexp(0)
            losses = (tops - picked.sum(0)) + log_totals
            if smoothing:
                losses = (1.0 - smoothing) * losses + smoothing * ((spreads - log_masses).mean(0) + log_totals)
        ctx.smoothing, ctx.shards = smoothing, shards
        ctx.save_for_backward(logits, labels, counted, tops, log_totals)
        return torch.where(counted, losses, 0.0)

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> Any:
        logits, labels, counted, tops, log_totals = ctx.saved_tensors
        dlosses = torch.where(counted, dlosses, 0.0)
        with autocast_off(logits):
            if torch.is_grad_enabled():
                dx = _differentiable_gradient(dlosses, logits, labels, tops, ctx.smoothing, ctx.shards)
            else:
                dx = shard_gradient(dlosses, logits, labels, tops, log_totals, ctx.smoothing, ctx.shards)
        return dx, None, None, None


def _differentiable_gradient(
    dlosses: Tensor, logits: Tensor, labels: Tensor, tops: Tensor, smoothing: float, shards: int
) -> Tensor:
    width, powers = logits.shape[1], (logits - tops[:, None]).exp()
    totals = copy_to_tensor_model_parallel_region(reduce_from_tensor_model_parallel_region(powers.sum(1, True)))
    is_label = labels[:, None] == torch.arange(width, device=labels.device)
    targets = is_label.to(powers.dtype) * (1.0 - smoothing) + smoothing / (width * shards)
    return (copy_to_tensor_model_parallel_region(dlosses)[:, None] * (powers / totals - targets)).to(logits.dtype)


def _check(logits: Tensor, target: Tensor, smoothing: float, shards: int) -> None:
    if not logits.dim() or not logits.shape[-1] or logits.shape[:-1] != target.shape:
        raise RuntimeError(
            f"the logits have shape {tuple(logits.shape)} and target {tuple(target.shape)}, "
            "but need (..., classes) and (...)."
        )
    check_floating("vocab_parallel_logits", logits)
    check_device("target", target, logits)
    if target.is_floating_point():
        raise RuntimeError(f"target has dtype {target.dtype}, but must hold ids as integers.")
    if not 0.0 <= smoothing < 1.0:
        raise AssertionError(f"label_smoothing is {smoothing}, but must be at least 0 and below 1.")
    if smoothing and logits.shape[-1] * shards == 1:
        raise AssertionError(f"label_smoothing is {smoothing}, but there is no second class to take it.")
