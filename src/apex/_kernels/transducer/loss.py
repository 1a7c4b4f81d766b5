"""The transducer loss: normalise the rows of logits, walk the lattice from both ends, and write the gradient.

Everything kept per cell is a float32 plane of shape (batch, frames, steps), also when the logits are packed.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, next_power_of_2
from apex._kernels.row_softmax.logits import (
    logits_tiling,
    normalise,
    pick,
    store_gradient,
    strides_for_gradient,
    strides_for_reading,
)
from apex._kernels.row_softmax.tiles import constants, exp, rows_of
from apex._kernels.transducer.cells import SIZES, locate, utterance
from apex._runtime.replay import replayed


@triton.jit
def _next_label(
    labels: tl.tensor, b: tl.tensor, u: tl.tensor, emits: tl.tensor, steps: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """-1 where the cell emits no label, or the label is no class."""
    label = tl.load(labels + b * (steps - 1) + u, emits, other=-1)
    return tl.where((label >= 0) & (label < width), label, -1).to(tl.int32)


@Launcher
@triton.jit(do_not_specialize=[*SIZES, "width", "blank"])
def _transducer_normalise(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    labels: tl.tensor,
    width: tl.tensor,
    blank: tl.tensor,
    lses: tl.tensor,
    moves: tl.tensor,
    f_len: tl.tensor,
    y_len: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`moves` gets two numbers a cell: the log-probabilities of the blank and of the next label."""
    await_previous(EARLY)
    row, _ = rows_of(tl.program_id(0), rows, ROWS)
    b, t, u, valid, _, own_steps, _ = locate(row, f_len, y_len, ends, (rows, batch, frames, steps), 1)
    label = _next_label(labels, b, u, valid & (u + 1 < own_steps), steps, width)
    start, end = row.to(tl.int64) * row_stride, width // ALIGN * ALIGN
    top, total, _ = normalise(x, start, column_stride, width, valid, None, 0, end, ALIGN, EDGES, BLOCK, PIECES)
    of_blank = pick(x, start, column_stride, blank, valid)
    of_label = tl.where(label >= 0, pick(x, start, column_stride, label, label >= 0), float("nan"))
    lse, cell = top + tl.log(total), (b * frames + t) * steps + u
    tl.store(lses + cell, lse, valid)
    tl.store(moves + 2 * cell, of_blank - lse, valid)
    tl.store(moves + 2 * cell + 1, of_label - lse, valid)


@triton.jit
def _log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + tl.log(1.0 + exp(tl.where(a == b, 0.0, -tl.abs(a - b))))


@Launcher
@triton.jit(do_not_specialize=SIZES)
def _transducer_lattice(
    moves: tl.tensor,
    lses: tl.tensor,
    alphas: tl.tensor,
    betas: tl.tensor,
    losses: tl.tensor,
    f_len: tl.tensor,
    y_len: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    BLOCK: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program per utterance and direction holds a diagonal. β is α's recursion on the mirrored lattice.

    The moves of `AHEAD` diagonals are loaded at once, since the wait for memory would otherwise be most of a step.
    """
    await_previous(EARLY)
    b, is_alpha = tl.program_id(0), tl.program_id(1)
    _, _, own_frames, own_steps, _ = utterance(b, f_len, y_len, ends, (rows, batch, frames, steps), 1)
    lane = tl.arange(0, BLOCK)
    if is_alpha == 2:  # a third program gives values to the cells beyond the utterance
        for row in range(frames):
            at = (b.to(tl.int64) * frames + row) * steps + lane
            is_beyond = (lane < steps) & ((row >= own_frames) | (lane >= own_steps))
            tl.store(lses + at, 0.0, is_beyond)
            tl.store(alphas + at, 0.0, is_beyond)
            tl.store(betas + at, 0.0, is_beyond)
        return
    corner = b.to(tl.int64) * frames * steps + (1 - is_alpha) * ((own_frames - 1).to(tl.int64) * steps + own_steps - 1)
    direction = 2 * is_alpha - 1
    value = tl.where(lane == 0, 0.0, float("-inf"))
    for first in range(0, own_frames + own_steps - 1, AHEAD):
        loaded: tl.tuple = ()
        for k in tl.static_range(AHEAD):
            frame = first + k - lane
            valid = (frame >= 0) & (frame < own_frames) & (lane < own_steps)
            cell = corner + (frame.to(tl.int64) * steps + lane) * direction
            # A move belongs to the cell that it leaves, which for α is the one before.
            by_blank = tl.load(moves + 2 * (cell - is_alpha * steps), valid & (frame >= is_alpha), other=0.0)
            by_label = tl.load(moves + 2 * (cell - is_alpha) + 1, valid & (lane > 0), other=float("-inf"))
            loaded += ((cell, valid, by_blank, by_label),)
        for k in tl.static_range(AHEAD):
            cell, valid, by_blank, by_label = loaded[k]
            beside = tl.gather(value, tl.maximum(lane - 1, 0), 0)
            value = tl.where(valid, _log_add_exp(value + by_blank, beside + by_label), value)
            tl.store(alphas + cell, value, valid & (is_alpha == 1))
            tl.store(betas + cell, value, valid & (is_alpha == 0))
    loss = tl.where((own_frames > 0) & (own_steps > 0), -value, float("nan"))
    tl.store(losses + b + 0 * lane, loss, (lane == tl.maximum(own_steps - 1, 0)) & (is_alpha == 0))


@Launcher
@triton.jit(do_not_specialize=[*SIZES, "width", "blank", "dloss_stride", "row_steps"])
def _transducer_gradient(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    labels: tl.tensor,
    width: tl.tensor,
    blank: tl.tensor,
    lses: tl.tensor,
    alphas: tl.tensor,
    betas: tl.tensor,
    dlosses: tl.tensor,
    dloss_stride: tl.tensor,
    dx: tl.tensor,
    row_steps: tl.tensor,
    f_len: tl.tensor,
    y_len: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each cell is a cross entropy whose targets are the shares of alignments that leave it by blank and by label."""
    await_previous(EARLY)
    row, present = rows_of(tl.program_id(0) // row_steps, rows, ROWS)
    b, t, u, valid, own_frames, own_steps, _ = locate(row, f_len, y_len, ends, (rows, batch, frames, steps), 1)
    waits, emits = valid & (t + 1 < own_frames), valid & (u + 1 < own_steps)
    label = _next_label(labels, b, u, emits, steps, width)
    start, cell = row.to(tl.int64) * row_stride, (b * frames + t) * steps + u
    lse = tl.load(lses + cell, valid, other=0.0)
    dloss = tl.load(dlosses + b * dloss_stride, valid, other=0.0).to(tl.float32)
    before = tl.load(alphas + cell, valid, other=0.0) - tl.load(betas + b * frames * steps, valid, other=0.0)
    after_blank = tl.load(betas + cell + steps, waits, other=0.0)
    after_blank = tl.where(emits & ~waits, float("-inf"), after_blank)  # on the last frame, labels must come first
    after_label = tl.load(betas + cell + 1, emits, other=float("-inf"))
    by_blank = dloss * exp(before + after_blank + (pick(x, start, column_stride, blank, valid) - lse))
    by_label = dloss * exp(before + after_label + (pick(x, start, column_stride, label, label >= 0) - lse))
    store_gradient(
        *(x, dx, row, row_stride, column_stride, width, present, valid, tl.program_id(0) % row_steps),
        *(lse, 0.0, by_blank + by_label, 0.0, ((blank, by_blank), (label, by_label))),
        ALIGN,
        EDGES,
        BLOCK,
        PIECES,
    )


def lattice_settings(steps: int) -> dict[str, int]:
    block = max(64, next_power_of_2(steps))
    ahead = 16 if block <= 256 else 8 if block <= 512 else 1  # diagonals that are loaded before they are needed
    return {"BLOCK": block, "AHEAD": ahead, "num_warps": min(block // 32, 16)}


@replayed
def forward(
    x: torch.Tensor, labels: torch.Tensor, frames: int, blank: int, *lengths: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """For x as a matrix: the losses, and the planes of normalisers, α and β."""
    device, (rows, width), tiling = x.device, x.shape, logits_tiling(x, False)
    batch, _, steps = shape = (labels.shape[0], frames, labels.shape[1] + 1)
    lses = torch.empty(shape, dtype=torch.float32, device=device)
    alphas, betas, moves = torch.empty_like(lses), torch.empty_like(lses), lses.new_empty((*shape, 2))
    losses, layout = x.new_empty(batch), (*lengths, rows, *shape)
    inputs, grid = (x, *strides_for_reading(x), labels, width, blank), (cdiv(rows, tiling.rows),)
    _transducer_normalise(device, grid, *inputs, lses, moves, *layout, **constants(tiling))
    _transducer_lattice(device, (batch, 3), moves, lses, alphas, betas, losses, *layout, **lattice_settings(steps))
    return losses, lses, alphas, betas


@replayed
def backward(
    dlosses: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor, blank: int, *others: Any
) -> torch.Tensor:
    """`others` are the three lengths, and the three planes from `forward`."""
    lengths, planes = others[:3], others[3:]
    x, dx = scores.flatten(0, -2), torch.empty_like(scores, memory_format=torch.contiguous_format)
    (rows, width), tiling = x.shape, logits_tiling(x, True)
    row_steps = tiling.steps(width)
    _transducer_gradient(
        x.device,
        (cdiv(rows, tiling.rows) * row_steps,),
        *(x, *strides_for_gradient(x), labels, width, blank, *planes, dlosses, dlosses.stride(0), dx, row_steps),
        *(*lengths, rows, *planes[0].shape),
        **constants(tiling),
    )
    return dx
