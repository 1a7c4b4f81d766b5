"""Layer norm and RMS norm over the rows of a contiguous tensor: the forward pass."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from apex._kernels.launcher import DTYPES, Launcher, cdiv, next_power_of_2
from apex._kernels.replay import replayed


class Tiling(NamedTuple):
    """A program holds `rows` rows, each as `pieces` blocks, so that a width such as 3 x 4096 wastes no registers."""

    rows: int
    block: int
    pieces: int
    warps: int


@triton.jit
def load_rounded(pointers: tl.tensor, mask: tl.tensor, ROUND: tl.constexpr) -> tl.tensor:
    """Load as float32, by way of the dtype that autocast would have cast to."""
    values = tl.load(pointers, mask, other=0.0)
    if ROUND is not None:
        values = values.to(tl.float32).to(ROUND)
    return values.to(tl.float32)


@triton.jit
def load_gain(
    weight: tl.tensor, columns: tl.tensor, width: tl.tensor, ROUND: tl.constexpr, ONE_PLUS: tl.constexpr
) -> tl.tensor:
    if weight is None:
        gain = tl.full(columns.shape, 1.0, tl.float32)
    else:
        gain = load_rounded(weight + columns, columns < width, ROUND)
        if ONE_PLUS:
            gain += 1.0
    return gain


@triton.jit
def lanes_of(ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """Column numbers. Given one short row of gains, Triton would move the whole tile between threads to suit it."""
    lanes = tl.arange(0, BLOCK)[None, :]
    if ALIGN > 1 and BLOCK < 1024:
        lanes += tl.zeros((ROWS, 1), tl.int32)
    return lanes


@triton.jit
def _affine(
    normalised: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    ROUND: tl.constexpr,
    ONE_PLUS: tl.constexpr,
) -> tl.tensor:
    result = normalised * load_gain(weight, columns, width, ROUND, ONE_PLUS)
    if bias is not None:
        result += load_rounded(bias + columns, columns < width, ROUND)
    return result


@Launcher
@triton.jit(do_not_specialize=["rows"])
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
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    width = width // ALIGN * ALIGN  # tells the compiler how wide an access may be
    first = tl.program_id(0).to(tl.int64) * ROWS
    row = tl.arange(0, ROWS)[:, None]
    lanes = lanes_of(ROWS, BLOCK, ALIGN)
    present = row < rows - first
    x += first * width + row * width
    y += first * width + row * width
    # Measuring from a row's first element keeps every digit when the mean dwarfs the spread.
    origin = 0.0 if means is None else load_rounded(x, present, ROUND)
    values: tl.tuple = ()
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for i in tl.static_range(PIECES):
        mask = present & (i * BLOCK + lanes < width)
        values += (tl.where(mask, load_rounded(x + i * BLOCK + lanes, mask, ROUND) - origin, 0.0),)
        total += values[i]
    mean = 0.0
    if means is not None:
        mean = tl.sum(total, 1, keep_dims=True) / width
        tl.store(means + first + row, origin + mean, present)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for i in tl.static_range(PIECES):
        centred = tl.where(i * BLOCK + lanes < width, values[i] - mean, 0.0)
        squares += centred * centred
    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    tl.store(rstds + first + row, rstd, present)
    for i in tl.static_range(PIECES):
        columns = i * BLOCK + lanes
        result = _affine((values[i] - mean) * rstd, weight, bias, columns, width, ROUND, ONE_PLUS)
        tl.store(y + columns, result, present & (columns < width))


@Launcher
@triton.jit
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
    BLOCK: tl.constexpr,
) -> None:
    """For rows that do not fit in registers: two passes, the second mostly from the L2 cache."""
    width = width // ALIGN * ALIGN
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    x += row * width
    y += row * width
    origin = 0.0 if means is None else load_rounded(x, True, ROUND)
    lane_means = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    blocks = (width - 1) // BLOCK + 1
    for i in range(blocks):
        mask = i * BLOCK + lanes < width
        values = load_rounded(x + i * BLOCK + lanes, mask, ROUND) - origin
        if means is None:
            squares += values * values
        else:  # Welford's update, lane by lane
            step = tl.where(mask, values - lane_means, 0.0)
            lane_means += step * (1.0 / (i + 1))
            squares += step * (values - lane_means)
    mean = 0.0
    if means is not None:
        counts = tl.where((blocks - 1) * BLOCK + lanes < width, blocks, blocks - 1).to(tl.float32)
        mean = tl.sum(counts * lane_means) / width
        squares += counts * (lane_means - mean) * (lane_means - mean)
        tl.store(means + row, origin + mean)
    rstd = tl.rsqrt(tl.sum(squares) / width + eps)
    tl.store(rstds + row, rstd)
    for i in range(blocks):
        columns = (blocks - 1 - i) * BLOCK + lanes  # backwards, since the end was read last
        values = load_rounded(x + columns, columns < width, ROUND) - origin
        result = _affine((values - mean) * rstd, weight, bias, columns, width, ROUND, ONE_PLUS)
        tl.store(y + columns, result, columns < width)


def split_row(width: int, smallest_block: int) -> tuple[int, int]:
    """(block, pieces) that cover `width` with the least padding, in at most 8 pieces."""
    whole = next_power_of_2(width)
    blocks = [whole] + [whole // parts for parts in (4, 8) if whole // parts >= smallest_block]
    block = min(blocks, key=lambda size: cdiv(width, size) * size)
    return block, cdiv(width, block)


def most_warps() -> int:
    """1024 threads make a program at most, and AMD's warps have 64."""
    return 16 if torch.version.hip else 32


def forward_tiling(width: int, align: int) -> Tiling:
    """With 0 pieces, the row is too wide for registers."""
    if width > 32768:
        return Tiling(1, 16384, 0, most_warps())
    block, pieces = split_row(width, 256)
    rows = max(1, 2048 // next_power_of_2(width))
    warps = min(rows * block // 256, max(4, next_power_of_2(width) // 1024), most_warps())
    return Tiling(min(rows, 256), block, pieces, max(1, warps))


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
    width = math.prod(shape)
    device, rows, align = x.device, x.numel() // width, math.gcd(width, 8)
    y = torch.empty(x.shape, dtype=dtype, device=device)
    rstds = torch.empty(rows, dtype=torch.float32, device=device)
    means = torch.empty(rows, dtype=torch.float32, device=device) if centred else None
    tensors, tiling = (x, weight, bias, y, means, rstds), forward_tiling(width, align)
    constants = {
        "ROUND": round_to and DTYPES[round_to],
        "ONE_PLUS": one_plus,
        "ALIGN": align,
        "BLOCK": tiling.block,
        "num_warps": tiling.warps,
    }
    if tiling.pieces:
        grid = (cdiv(rows, tiling.rows),)
        _row_norm_forward(device, grid, *tensors, rows, width, eps, ROWS=tiling.rows, PIECES=tiling.pieces, **constants)
    else:
        _row_norm_forward_wide(device, (rows,), *tensors, width, eps, **constants)
    return y, means, rstds
