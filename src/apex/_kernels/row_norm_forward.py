"""Layer norm and RMS norm over the rows of a tensor: the forward pass."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from apex._kernels.launcher import DTYPES, Launcher, cdiv, next_power_of_2
from apex._kernels.replay import replayed
from apex._kernels.row_norm_tiles import (
    alignment,
    contiguous,
    cut,
    edges,
    interior_start,
    load_gain,
    load_rounded,
    measure_row,
    piece,
    rounded,
    row_sum,
    rows_of,
    shifted,
    split_row,
)


class Tiling(NamedTuple):
    """A program holds `rows` rows, each as `pieces` blocks, so that a width such as 3 x 4096 wastes no registers."""

    rows: int
    block: int
    pieces: int
    warps: int


@triton.jit
def _affine(
    normalised: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    part: tl.tuple,
    ROUND: tl.constexpr,
    ONE_PLUS: tl.constexpr,
) -> tl.tensor:
    result = normalised * load_gain(weight, part, ROUND, ONE_PLUS)
    if bias is not None:
        result += load_rounded(bias + part[1], part[2], ROUND)
    return result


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
    ROUND: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    PERIOD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    head, interior = measure_row(tl.program_id(0) % PERIOD, width, ALIGN, PERIOD)
    parts = cut(0, width, head, interior, ALIGN, PERIOD, ROWS, BLOCK, PIECES)
    row = rows_of(tl.program_id(0), ROWS, PERIOD)
    present, start = row < rows, interior_start(row, width, head, ALIGN)
    # Measuring from one of a row's elements keeps every digit when the mean dwarfs the spread.
    origin = 0.0 if means is None else load_rounded(x + start, present, ROUND)
    values: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        mask = present & parts[i][2]
        values += (tl.where(mask, load_rounded(x + start + parts[i][0], mask, ROUND) - origin, 0.0),)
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
    for i in tl.static_range(len(parts)):
        result = _affine((values[i] - mean) * rstd, weight, bias, parts[i], ROUND, ONE_PLUS)
        tl.store(y + start + parts[i][0], result, present & parts[i][2])


@Launcher
@triton.jit(do_not_specialize=["width"])
def _row_norm_forward_wide(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ROUND: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    PERIOD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For rows that do not fit in registers: two passes, the second mostly from the L2 cache."""
    head, interior = measure_row(tl.program_id(0) % PERIOD, width, ALIGN, PERIOD)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x += interior_start(row, width, head, ALIGN)
    y += interior_start(row, width, head, ALIGN)
    origin = 0.0 if means is None else load_rounded(x, True, ROUND)
    ends = edges(tl.arange(0, 16), width, head, interior, PERIOD > 1)
    at_ends = tl.where(ends[2], load_rounded(x + ends[0], ends[2], ROUND) - origin, 0.0)
    lane_means = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    blocks = (interior - 1) // BLOCK + 1
    for i in range(blocks):
        mask = i * BLOCK + lanes < interior
        values = load_rounded(x + i * BLOCK + lanes, mask, ROUND) - origin
        if means is None:
            squares += values * values
        else:  # Welford's update, lane by lane
            step = tl.where(mask, values - lane_means, 0.0)
            lane_means += step * (1.0 / (i + 1))
            squares += step * (values - lane_means)
    mean = 0.0
    if means is not None:
        counts = tl.where((blocks - 1) * BLOCK + lanes < interior, blocks, blocks - 1).to(tl.float32)
        mean = (tl.sum(counts * lane_means) + tl.sum(at_ends)) / width
        squares += counts * (lane_means - mean) * (lane_means - mean)
        tl.store(means + row, origin + mean)
    at_ends = tl.where(ends[2], at_ends - mean, 0.0)
    rstd = tl.rsqrt((tl.sum(squares) + tl.sum(at_ends * at_ends)) / width + eps)
    tl.store(rstds + row, rstd)
    tl.store(y + ends[0], _affine(at_ends * rstd, weight, bias, ends, ROUND, ONE_PLUS), ends[2])
    for i in range(blocks):
        part = piece((blocks - 1 - i) * BLOCK + lanes, width, head, interior)  # backwards: the end was read last
        values = rounded(tl.load(x + part[0], part[2], eviction_policy="evict_first"), ROUND) - origin
        result = _affine((values - mean) * rstd, weight, bias, part, ROUND, ONE_PLUS)
        tl.store(y + part[0], result, part[2], eviction_policy="evict_first")


def forward_tiling(interior: int, align: int, period: int) -> Tiling:
    """With 0 pieces, the row is too wide for registers."""
    most_warps = 16 if torch.version.hip else 32  # 1024 threads
    if interior > 32768:
        return Tiling(1, 16384, 0, most_warps)
    block, pieces = split_row(interior, 32 if interior <= 512 else 256)
    if pieces > 5 and interior <= 512:  # too many registers for the padding that is saved
        block, pieces = next_power_of_2(interior), 1
    if align < 4 and interior <= 1024:  # several rows share each scalar load of a gain
        return Tiling(min(max(2, (1024 if pieces == 1 else 256) // block), 256), block, pieces, 2)
    rows = 1 if period > 1 else max(1, (2048 if pieces == 1 else 1024) // block)
    warps = min(rows * block // 256, max(4, next_power_of_2(interior) // 1024), most_warps)
    return Tiling(min(rows, 256), block, pieces, max(1, warps if rows > 1 or interior > 1024 else min(warps, 2)))


@replayed
def forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    shape: tuple[int, ...],
    eps: float,
    centred: bool,
    one_plus: bool,
    round_to: torch.dtype | None,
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
    constants = {
        "ROUND": round_to and DTYPES[round_to],
        "ONE_PLUS": one_plus,
        "ALIGN": align,
        "PERIOD": period,
        "BLOCK": tiling.block,
        "num_warps": tiling.warps,
    }
    if tiling.pieces:
        grid = (cdiv(rows, tiling.rows),)
        _row_norm_forward(device, grid, *tensors, rows, width, eps, ROWS=tiling.rows, PIECES=tiling.pieces, **constants)
    else:
        _row_norm_forward_wide(device, (rows,), *tensors, width, eps, **constants)
    return y, means, rstds
