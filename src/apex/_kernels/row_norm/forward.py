"""Layer norm and RMS norm over the rows of a tensor: the forward pass."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv
from apex._kernels.row_norm.plan import MOST_STRETCHES, STRETCH, alignment, count_stretches, forward_tiling
from apex._kernels.row_norm.tiles import (
    contiguous,
    cut,
    edges,
    interior_start,
    load_float,
    load_gain,
    measure_row,
    piece,
    row_sum,
    rows_of,
    shifted,
    stretch_of,
)


@triton.jit
def affine(
    normalised: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    part: tl.tuple,
    ONE_PLUS: tl.constexpr,
) -> tl.tensor:
    result = normalised * load_gain(weight, part, ONE_PLUS)
    if bias is not None:
        result += load_float(bias + part[1], part[2])
    return result


@triton.jit
def statistics(
    values: tl.tuple,
    parts: tl.tuple,
    origin: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Stores and returns the mean and the reciprocal deviation of rows that are measured from `origin`."""
    mean = 0.0
    if means is not None:
        mean = row_sum(values, PIECES) / width
        tl.store(means + row, origin + mean, present)
    squares: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        centred = tl.where(parts[i][2], values[i] - mean, 0.0)
        squares += (centred * centred,)
    rstd = tl.rsqrt(row_sum(squares, PIECES) / width + eps)
    tl.store(rstds + row, rstd, present)
    return mean, rstd


@Launcher
@triton.jit(do_not_specialize=["rows", "width"])
def _row_norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    PERIOD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    head, interior = measure_row(tl.program_id(0) % PERIOD, width, ALIGN, PERIOD)
    parts = cut(0, width, head, interior, ALIGN, PERIOD, ROWS, BLOCK, PIECES)
    row = rows_of(tl.program_id(0), ROWS, PERIOD)
    present, start = row < rows, interior_start(row, width, head, ALIGN)
    # Measuring from one of a row's elements keeps every digit when the mean dwarfs the spread.
    origin = 0.0 if means is None else load_float(x + start, present)
    values: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        mask = present & parts[i][2]
        values += (tl.where(mask, load_float(x + start + parts[i][0], mask) - origin, 0.0),)
    mean, rstd = statistics(values, parts, origin, means, rstds, row, present, width, eps, PIECES)
    for i in tl.static_range(len(parts)):
        result = affine((values[i] - mean) * rstd, weight, bias, parts[i], ONE_PLUS)
        tl.store(y + start + parts[i][0], result, present & parts[i][2])


@triton.jit
def _moments(
    x: tl.tensor,
    origin: tl.tensor,
    length: tl.tensor,
    at_ends: tl.tensor,
    has_end: tl.tensor,
    CENTRED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The count, mean and sum of squared deviations of `length` elements and the edges, measured from `origin`."""
    lanes, blocks = tl.arange(0, BLOCK), (length - 1) // BLOCK + 1
    lane_means = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for i in range(blocks):
        mask = i * BLOCK + lanes < length
        values = load_float(x + i * BLOCK + lanes, mask) - origin
        if CENTRED:  # Welford's update, lane by lane
            step = tl.where(mask, values - lane_means, 0.0)
            lane_means += step * (1.0 / (i + 1))
            squares += step * (values - lane_means)
        else:
            squares += values * values
    count, mean = length + tl.sum(has_end.to(tl.float32)), 0.0
    if CENTRED:
        counts = tl.where((blocks - 1) * BLOCK + lanes < length, blocks, blocks - 1).to(tl.float32)
        mean = (tl.sum(counts * lane_means) + tl.sum(at_ends)) / tl.maximum(count, 1.0)
        squares += counts * (lane_means - mean) * (lane_means - mean)
    at_ends = tl.where(has_end, at_ends - mean, 0.0)
    return count, mean, tl.sum(squares) + tl.sum(at_ends * at_ends)


@triton.jit
def _merged(partials: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The mean and the sum of squared deviations of a row, from what `_moments` gave for each of its stretches."""
    stretch = tl.arange(0, MOST_STRETCHES)
    at, mask = partials + 3 * stretch, stretch < tl.num_programs(1)
    counts, means = tl.load(at, mask, other=0.0), tl.load(at + 1, mask, other=0.0)
    mean = tl.sum(counts * means) / width
    return mean, tl.sum(tl.load(at + 2, mask, other=0.0) + counts * (means - mean) * (means - mean))


@Launcher
@triton.jit(do_not_specialize=["width"])
def _row_norm_forward_wide(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    partials: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    PERIOD: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For rows that do not fit in registers: two passes, the second mostly from the L2 cache.

    With `partials`, several programs share a row, and each pass is a launch: first without `y`, then with it.
    """
    head, interior = measure_row(tl.program_id(0) % PERIOD, width, ALIGN, PERIOD)
    first, length = stretch_of(interior, ALIGN, BLOCK)
    row = tl.program_id(0).to(tl.int64)
    is_first, start = tl.program_id(1) == 0, interior_start(row, width, head, ALIGN)
    await_previous(EARLY)
    x += start
    origin = 0.0 if means is None else load_float(x, True)
    ends = edges(tl.arange(0, 16), width, head, interior, is_first if PERIOD > 1 else False)
    at_ends = tl.where(ends[2], load_float(x + ends[0], ends[2]) - origin, 0.0)
    if partials is not None:
        partials += 3 * row * tl.num_programs(1)
    if partials is None or y is None:
        count, mean, squares = _moments(x + first, origin, length, at_ends, ends[2], means is not None, BLOCK)
    else:
        mean, squares = _merged(partials, width)
    if y is None:
        partials += 3 * tl.program_id(1)
        tl.store(partials, count)
        tl.store(partials + 1, mean)
        tl.store(partials + 2, squares)
    else:
        y += start
        rstd = tl.rsqrt(squares / width + eps)
        tl.store(rstds + row, rstd, is_first)
        if means is not None:
            tl.store(means + row, origin + mean, is_first)
        tl.store(y + ends[0], affine((at_ends - mean) * rstd, weight, bias, ends, ONE_PLUS), ends[2])
        blocks = (length - 1) // BLOCK + 1
        for i in range(blocks):  # backwards: the end was read last
            part = piece(first + (blocks - 1 - i) * BLOCK + tl.arange(0, BLOCK), width, head, first + length)
            values = tl.load(x + part[0], part[2], eviction_policy="evict_first").to(tl.float32) - origin
            result = affine((values - mean) * rstd, weight, bias, part, ONE_PLUS)
            tl.store(y + part[0], result, part[2], eviction_policy="evict_first")


def forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    shape: Sequence[int],
    eps: float,
    centred: bool,
    one_plus: bool,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """Returns y in `dtype`, and each row's mean (if `centred`) and reciprocal standard deviation."""
    device, width = x.device, math.prod(shape)
    x, weight, bias = contiguous(x, weight, bias)
    rows, (align, period) = x.numel() // width, alignment(width, min(x.element_size(), dtype.itemsize))
    y = torch.empty_like(x) if dtype == x.dtype else torch.empty_like(x, dtype=dtype)
    rstds = torch.empty(rows, dtype=torch.float32, device=device)
    means = torch.empty_like(rstds) if centred else None
    tensors = (x, *shifted(weight, bias, width, period), y, means, rstds)
    tiling = forward_tiling(width // align * align, align, period)
    constants = {"ONE_PLUS": one_plus, "ALIGN": align, "PERIOD": period}
    block, warps = tiling.block, tiling.warps
    if tiling.pieces:
        constants |= {"ROWS": tiling.rows, "BLOCK": block, "PIECES": tiling.pieces, "num_warps": warps}
        _row_norm_forward(device, (cdiv(rows, tiling.rows),), *tensors, rows, width, eps, **constants)
    elif (stretches := count_stretches(rows, width, device)) == 1:
        _row_norm_forward_wide(device, (rows,), *tensors, None, width, eps, **constants, BLOCK=block, num_warps=warps)
    else:
        partials = torch.empty((rows, stretches, 3), dtype=torch.float32, device=device)
        for given in ((x, None, None, None, means, rstds), tensors):
            _row_norm_forward_wide(device, (rows, stretches), *given, partials, width, eps, **constants, **STRETCH)
    return y, means, rstds
