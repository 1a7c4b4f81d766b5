"""What a head computes from its logits, in differentiable PyTorch operators.

A stretch of the classes has four statistics for each row: log Σ exp z; the label's logit, or 0 if it lies elsewhere;
Σ weight·z; and the entropy. A row has three results: its loss, the z-loss within that, and its entropy.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from apex._runtime.precision import compute_dtype

MASKED = -1e30  # stands for -inf where 0 times it must be 0


class Formula(NamedTuple):
    scale: float
    cap: float  # 0: none
    smoothing: float
    z_loss: float
    with_entropy: bool
    ignored: int  # the label of rows that do not count


class Head(NamedTuple):
    """A formula with its labels, for `width` of the `classes`, from number `first` on."""

    formula: Formula
    target: Tensor
    class_weights: Tensor | None  # of all classes
    weight_sum: Tensor | None  # if the formula needs it
    first: int
    width: int
    classes: int


def head_of(formula: Formula, target: Tensor, weights: Tensor | None, first: int, width: int, classes: int) -> Head:
    weight_sum = weights.sum() if weights is not None and formula.smoothing else None
    return Head(formula, target, weights, weight_sum, first, width, classes)


def shaped(logits: Tensor, formula: Formula) -> Tensor:
    z = logits.to(compute_dtype(logits))
    if formula.scale != 1:
        z = z * formula.scale
    return (z / formula.cap).tanh() * formula.cap if formula.cap else z


def statistics_of(z: Tensor, labels: Tensor, head: Head) -> Tensor:
    columns = labels.long() - head.first
    nearest = columns.clamp(0, head.width - 1)
    picked = torch.where(columns == nearest, z.gather(1, nearest[:, None])[:, 0], 0.0)
    spread = entropy = torch.zeros_like(picked)
    if head.formula.smoothing:
        spread = (z if head.class_weights is None else z * own_weights(head)).sum(1)
    z = z.clamp(min=MASKED)
    if head.formula.with_entropy:
        logs = z.log_softmax(1)
        entropy = -(logs.exp() * logs).sum(1)
    return torch.stack((z.logsumexp(1), picked, spread, entropy))


def merged(stretches: Tensor) -> Tensor:
    """The statistics of all classes, from (stretches, 4, rows)."""
    lses, picked, spreads, entropies = stretches.unbind(1)
    logs = lses.log_softmax(0)
    return torch.stack((lses.logsumexp(0), picked.sum(0), spreads.sum(0), (logs.exp() * (entropies - logs)).sum(0)))


def results_of(statistics: Tensor, labels: Tensor, head: Head) -> tuple[Tensor, Tensor, Tensor]:
    formula, counts = head.formula, labels != head.formula.ignored
    lse, picked, spread, entropy = torch.where(counts, statistics, 0.0).unbind(0)
    weights = label_weights(labels, head, lse.dtype)
    loss, z_loss = (1 - formula.smoothing) * weights * (lse - picked), formula.z_loss * weights * lse * lse
    if formula.smoothing:
        loss = loss + formula.smoothing / head.classes * (total_weight(head) * lse - spread)
    return loss + z_loss, z_loss, entropy


def label_weights(labels: Tensor, head: Head, dtype: torch.dtype) -> Tensor:
    """0 for an ignored label, and NaN for one that is no class."""
    nearest = labels.clamp(0, head.classes - 1)
    weights = torch.ones_like(labels, dtype=dtype) if head.class_weights is None else head.class_weights[nearest]
    return torch.where(labels == head.formula.ignored, 0.0, torch.where(labels == nearest, weights, torch.nan))


def total_weight(head: Head) -> Tensor | int:
    return head.classes if head.weight_sum is None else head.weight_sum


def own_weights(head: Head) -> Tensor | int:
    return 1 if head.class_weights is None else head.class_weights[head.first : head.first + head.width]
