"""Sigmoid focal loss over contiguous (anchors, classes) logits, and its gradient.

With z the logit of a negative, or minus that of a positive, an element's loss is
weight·σ(z)^gamma·(softplus(z) − z·smoothing/2). The logits are read as one flat run, so any number of classes gets wide
accesses. Backward computes all of it again, which is faster than storing anything of the logits' size.
"""

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors, next_power_of_2

LOG2_E = tl.constexpr(1.4426950408889634)
FORWARD_BLOCK, BACKWARD_BLOCK = 4096, 2048


@triton.jit
def _log1p_over(e: tl.tensor) -> tl.tensor:
    """log(1 + e) / e for e in [0, 1], by a polynomial with a relative error of 2.2e-7. 1 + e would lose a small e."""
    series = 0.0449865683 + e * -0.00877893346
    series = 0.17847202 + e * (-0.109022814 + e * series)
    series = 0.332840635 + e * (-0.245368641 + e * series)
    return 1.0 + e * (-0.499981803 + e * series)


@triton.jit
def _anchor_lanes(
    label: tl.tensor, mask: tl.tensor, begin: tl.tensor, CLASSES: tl.constexpr, REAL: tl.constexpr
) -> tl.tuple:
    """For an anchor whose first class is in lane `begin`: its positive's lane or -1, and where its loss ends."""
    target = tl.load(label, mask)
    hot = tl.where(target.to(tl.uint64) < CLASSES, begin + target.to(tl.int32), -1)
    return hot, tl.where(target == -2, 0, begin + REAL)


@triton.jit
def _block(
    logits: tl.tensor,
    labels: tl.tensor,
    gradient: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    first_column: tl.tensor,
    anchors_left: tl.tensor,
    numbers: tl.tuple,
    half_smoothing: tl.tensor,
    CLASSES: tl.constexpr,
    REAL: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Stores the gradient if it is given, or else returns each row's loss. A row of `at` meets two anchors at most."""
    positive_weight, negative_weight, gamma = numbers
    p = tl.load(logits + at, mask).to(tl.float32)
    start = (first_column + tl.arange(0, at.shape[0])[:, None] * VECTOR).to(tl.uint32)
    anchor, column = (start // CLASSES).to(tl.int32), (start % CLASSES).to(tl.int32)
    lane = tl.arange(0, VECTOR)[None, :]
    hot, end = _anchor_lanes(labels + anchor, None if mask is None else anchor < anchors_left, -column, CLASSES, REAL)
    positive, counts = lane == hot, lane < end
    if CLASSES % VECTOR != 0:
        begin = CLASSES - column
        reached = begin < VECTOR
        if mask is not None:
            reached &= anchor + 1 < anchors_left
        hot, end = _anchor_lanes(labels + anchor + 1, reached, begin, CLASSES, REAL)
        positive |= lane == hot
        counts |= (lane >= begin) & (lane < end)
    elif REAL == CLASSES:
        counts = end > 0
    if mask is not None:
        counts &= mask

    # Instructions, not bytes, limit the forward pass.
    z = tl.where(positive, p * -1.0, p)  # which is free, where -p is a subtraction
    e = tl.exp2(tl.abs(p) * -LOG2_E)
    ratio = _log1p_over(e)
    softplus, log_sigmoid = tl.fma(e, ratio, tl.maximum(z, 0.0)), tl.fma(e * -1.0, ratio, tl.minimum(z, 0.0))
    entropy = softplus if half_smoothing is None else softplus - half_smoothing * z
    factor = tl.where(positive, positive_weight, negative_weight) * tl.exp2(log_sigmoid * (gamma * LOG2_E))
    total = tl.zeros(start.shape, tl.float32)
    if gradient is None:
        losses = factor * entropy
        if counts.shape[1] == 1:
            losses = tl.sum(losses, 1, keep_dims=True)
        total = tl.sum(tl.where(counts, losses, 0.0), 1, keep_dims=True)
    else:
        sigmoid = tl.exp2(log_sigmoid * LOG2_E)
        if half_smoothing is not None:
            sigmoid -= half_smoothing
        # In this order a huge entropy meets a zero before it can overflow.
        slope = tl.fma(factor * tl.exp2(softplus * -LOG2_E) * entropy, gamma, factor * sigmoid)
        if mask is None and counts.shape[1] == 1:
            tl.store(gradient + at, slope, counts)
            tl.store(gradient + at, 0.0, ~counts)
        else:
            tl.store(gradient + at, tl.where(counts, slope, 0.0), mask)
    return total


@Launcher
@triton.jit(do_not_specialize=["anchors"])
def _focal_loss(
    logits: tl.tensor,
    labels: tl.tensor,
    partials: tl.tensor,
    gradient: tl.tensor,
    dloss: tl.tensor,
    divisor: tl.tensor,
    anchors: tl.tensor,
    positive_weight: tl.tensor,
    negative_weight: tl.tensor,
    gamma: tl.tensor,
    half_smoothing: tl.tensor,
    CLASSES: tl.constexpr,
    REAL: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    first = tl.program_id(0).to(tl.int64) * (BLOCKS * BLOCK)
    anchor = first // CLASSES
    column = (first - anchor * CLASSES).to(tl.int32)
    logits += first
    labels += anchor
    if gradient is not None:
        gradient += first
        scale = tl.load(dloss).to(tl.float32) / tl.load(divisor).to(tl.float32)
        positive_weight *= -scale
        negative_weight *= scale
    numbers = (positive_weight, negative_weight, gamma)
    left, lanes = anchors.to(tl.int64) * CLASSES - first, tl.arange(0, VECTOR)[None, :]
    if left >= BLOCKS * BLOCK:
        at = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + lanes
        totals = tl.zeros((BLOCK // VECTOR, 1), tl.float32)
        for i in range(0, BLOCKS * BLOCK, BLOCK):
            totals += _block(
                logits, labels, gradient, at + i, None, column + i, None, numbers, half_smoothing, CLASSES, REAL, VECTOR
            )
        total = tl.sum(totals)
    else:  # in smaller blocks, or its masks would take registers from every program
        total, last = 0.0, (anchors - anchor).to(tl.int32)
        for i in range(0, left.to(tl.int32), BLOCK // BLOCKS):
            rest = i + tl.arange(0, BLOCK // BLOCKS // VECTOR)[:, None] * VECTOR + lanes
            mask = rest < left.to(tl.int32)
            losses = _block(
                logits, labels, gradient, rest, mask, column + i, last, numbers, half_smoothing, CLASSES, REAL, VECTOR
            )
            total += tl.sum(losses)
    if partials is not None:
        tl.store(partials + tl.program_id(0), total)


def forward(logits: torch.Tensor, labels: torch.Tensor, options: tuple[int, float, float, float]) -> torch.Tensor:
    """The undivided loss. `options` are the number of real classes, alpha, gamma and the smoothing."""
    # Several blocks share a program's sum across its threads, where there are enough to fill the device even so.
    blocks = 4 if logits.numel() >= 64 * FORWARD_BLOCK * multiprocessors(logits.device) else 1
    partials = logits.new_empty(cdiv(logits.numel(), blocks * FORWARD_BLOCK), dtype=torch.float32)
    _launch(logits, labels, (partials, None, None, None), options, FORWARD_BLOCK, blocks)
    return partials.sum()


def backward(
    dloss: torch.Tensor,
    logits: torch.Tensor,
    labels: torch.Tensor,
    divisor: torch.Tensor,
    options: tuple[int, float, float, float],
) -> torch.Tensor:
    gradient = torch.empty_like(logits)
    _launch(logits, labels, (None, gradient, dloss, divisor), options, BACKWARD_BLOCK, 1)
    return gradient


def _launch(
    logits: torch.Tensor,
    labels: torch.Tensor,
    others: tuple[torch.Tensor | None, ...],
    options: tuple[int, float, float, float],
    block: int,
    blocks: int,
) -> None:
    real, alpha, gamma, smoothing = options
    classes = logits.shape[-1]
    _focal_loss(
        logits.device,
        (cdiv(logits.numel(), blocks * block),),
        *(logits, labels, *others, labels.numel(), alpha, 1 - alpha, gamma, smoothing / 2 or None),
        CLASSES=classes,
        REAL=real,
        VECTOR=min(next_power_of_2(classes + 1) // 2, 16 // logits.element_size()),
        BLOCK=block,
        BLOCKS=blocks,
        num_warps=4,
    )
