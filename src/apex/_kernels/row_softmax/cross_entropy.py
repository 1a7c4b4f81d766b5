"""Cross entropy with label smoothing. Forward reads the logits once; backward reads them once and writes dx."""

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors
from apex._kernels.row_softmax.logits import (
    logits_tiling,
    normalise,
    pick,
    store_gradient,
    strides_for_gradient,
    strides_for_reading,
)
from apex._kernels.row_softmax.tiles import LOWEST, constants, exp, rows_of
from apex._runtime.replay import replayed

MOST_SPLITS = 64


@triton.jit
def _load_labels(
    labels: tl.tensor, row: tl.tensor, present: tl.tensor, width: tl.tensor, padding: tl.tensor
) -> tl.tuple:
    """Each row's class (-1 if it has none), and whether the row is to be read."""
    label = tl.load(labels + row, present, other=-1)
    counted = (label >= 0) & (label < width)
    if padding is not None:
        counted &= label != padding
        present = counted
    return tl.where(counted, label, -1).to(width.dtype), present


@triton.jit
def _finish(
    losses: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    label: tl.tensor,
    picked: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    smoothing: tl.tensor,
) -> None:
    log_total = tl.log(total)
    loss = (top - picked) + log_total
    if smoothing is not None:
        loss -= smoothing * mean
    tl.store(losses + row, tl.where(label >= 0, loss, 0.0), present)
    if log_totals is None:
        tl.store(tops + row, top + log_total, present)
    else:
        tl.store(tops + row, top, present)
        tl.store(log_totals + row, log_total, present)


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "padding", "span"])
def _cross_entropy_forward(
    x: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    partials: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    padding: tl.tensor,
    smoothing: tl.tensor,
    span: tl.tensor,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Given `partials`, a program covers only `span` elements of its rows, and `_cross_entropy_merge` finishes."""
    await_previous(EARLY)
    row, present = rows_of(tl.program_id(0), rows, ROWS)
    label, active = _load_labels(labels, row, present, width, padding)
    start, begin = row.to(tl.int64) * row_stride, tl.program_id(1).to(width.dtype) * span
    picked = pick(x, start, column_stride, label, label >= 0)
    # Measuring the mean from the label's logit keeps every digit when the logits share a large offset.
    origin = None if smoothing is None else tl.maximum(picked, LOWEST)
    end = begin + tl.minimum(span, width // ALIGN * ALIGN - begin)
    top, total, mean = normalise(
        x, start, column_stride, width, active, origin, begin, end, ALIGN, EDGES, BLOCK, PIECES
    )
    if partials is None:
        _finish(losses, tops, log_totals, row, present, label, picked, top, total, mean, smoothing)
    else:
        partial = partials + 3 * (row * tl.num_programs(1) + tl.program_id(1))
        tl.store(partial, top, present)
        tl.store(partial + 1, total, present)
        tl.store(partial + 2, mean, present)


@Launcher
@triton.jit(do_not_specialize=["width", "padding", "splits"])
def _cross_entropy_merge(
    x: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    partials: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    width: tl.tensor,
    padding: tl.tensor,
    smoothing: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    row, split = tl.program_id(0), tl.arange(0, BLOCK)
    partial = partials + 3 * (row * splits + split)
    split_tops = tl.load(partial, split < splits, other=LOWEST)
    top = tl.max(split_tops)
    total = tl.sum(tl.load(partial + 1, split < splits, other=0.0) * exp(split_tops - top))
    mean = tl.sum(tl.load(partial + 2, split < splits, other=0.0))
    present = row >= 0
    label, _ = _load_labels(labels, row, present, width, padding)
    picked = pick(x, row.to(tl.int64) * row_stride, column_stride, label, label >= 0)
    _finish(losses, tops, log_totals, row, present, label, picked, top, total, mean, smoothing)


@Launcher
@triton.jit(do_not_specialize=["dloss_stride", "rows", "width", "padding", "steps"])
def _cross_entropy_backward(
    dlosses: tl.tensor,
    x: tl.tensor,
    labels: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    dx: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    dloss_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    padding: tl.tensor,
    on_label: tl.tensor,
    on_every_class: tl.tensor,
    steps: tl.tensor,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    row, present = rows_of(tl.program_id(0) // steps, rows, ROWS)
    label, active = _load_labels(labels, row, present, width, padding)
    dloss = tl.load(dlosses + row.to(tl.int64) * dloss_stride, active, other=0.0).to(tl.float32)
    top = tl.load(tops + row, active, other=0.0).to(tl.float32)
    log_total = 0.0 if log_totals is None else tl.load(log_totals + row, active, other=0.0)
    store_gradient(
        *(x, dx, row, row_stride, column_stride, width, present, active, tl.program_id(0) % steps),
        *(top, log_total, dloss, dloss * on_every_class, ((label, dloss * on_label),)),
        ALIGN,
        EDGES,
        BLOCK,
        PIECES,
    )


def count_splits(tiles: int, steps: int, processors: int) -> int:
    """How many programs share a row. More than one costs a second launch, which only idle processors repay."""
    if steps < 4 or tiles > 4 * processors:
        return 1
    return min(steps, cdiv(8 * processors, tiles), MOST_SPLITS)


@replayed
def forward(
    logits: torch.Tensor, labels: torch.Tensor, smoothing: float, padding: int | None, as_lse: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The losses, each row's maximum and log Σ exp(x - maximum); or, with `as_lse`, the sum of those and None."""
    device, (rows, width), tiling = logits.device, logits.shape, logits_tiling(logits, False)
    losses = torch.empty(rows, dtype=torch.float32, device=device)
    tops = torch.empty_like(losses)
    log_totals = None if as_lse else torch.empty_like(losses)
    tiles, steps = cdiv(rows, tiling.rows), tiling.steps(width)
    steps_each = cdiv(steps, count_splits(tiles, steps, multiprocessors(device)))
    splits, span = cdiv(steps, steps_each), min(steps_each * tiling.block * tiling.pieces, width)
    partials = losses.new_empty((rows, splits, 3)) if splits > 1 else None
    memory = (logits, labels, losses, tops, log_totals, partials, *strides_for_reading(logits))
    options = (width, padding, smoothing or None)
    _cross_entropy_forward(device, (tiles, splits), *memory, rows, *options, span, **constants(tiling))
    if splits > 1:
        _cross_entropy_merge(device, (rows,), *memory, *options, splits, BLOCK=MOST_SPLITS, num_warps=1)
    return losses, tops, log_totals


@replayed
def backward(
    dlosses: torch.Tensor,
    logits: torch.Tensor,
    labels: torch.Tensor,
    tops: torch.Tensor,
    log_totals: torch.Tensor | None,
    smoothing: float,
    padding: int | None,
) -> torch.Tensor:
    device, (rows, width), tiling = logits.device, logits.shape, logits_tiling(logits, True)
    dx = torch.empty((rows, width), dtype=logits.dtype, device=device)
    steps = tiling.steps(width)
    _cross_entropy_backward(
        device,
        (cdiv(rows, tiling.rows) * steps,),
        *(dlosses, logits, labels, tops, log_totals, dx, *strides_for_gradient(logits), dlosses.stride(0)),
        *(rows, width, padding, 1.0 - smoothing, smoothing / width, steps),
        **constants(tiling),
    )
    return dx
