"""Layer norm and RMS norm: the backward pass.

A persistent grid strides over the rows. Each program sums its share of the parameters' gradients in registers, and a
second kernel adds the shares in a fixed order, so results repeat bit for bit.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from apex._kernels.launcher import DTYPES, Launcher, cdiv, multiprocessors, next_power_of_2, shared_memory
from apex._kernels.row_norm_forward import load_gain, load_rounded, split_row


class Schedule(NamedTuple):
    """A program holds `rows` x `pieces` x `block` elements. If that is not whole rows, their sums take a pass first."""

    rows: int
    block: int
    pieces: int
    warps: int
    stages: int
    programs_per_multiprocessor: int


@triton.jit
def _load_statistics(means: tl.tensor, rstds: tl.tensor, row: tl.tensor, present: tl.tensor) -> tl.tuple:
    mean = 0.0 if means is None else tl.load(means + row, present, other=0.0)
    return mean, tl.load(rstds + row, present, other=0.0)


@triton.jit
def _normalised(
    saved: tl.tensor,
    mask: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    least_gain: tl.tensor,
    ROUND: tl.constexpr,
) -> tl.tensor:
    """x̂, from the saved input or, given `least_gain`, from the saved output. Zero where masked."""
    values = load_rounded(saved, mask, ROUND)
    if least_gain is None:
        values = (values - mean) * rstd
    else:
        if bias is not None:
            values -= load_rounded(bias + columns, columns < width, ROUND)
        values *= 1.0 / tl.where(gain < 0, tl.minimum(gain, -least_gain), tl.maximum(gain, least_gain))
        bound = 2 * tl.sqrt(width * 1.0)  # |x̂| <= sqrt(width): beyond it is only y's rounding over a tiny gain
        values = tl.where(values > bound, bound, tl.where(values < -bound, -bound, values))
    return tl.where(mask, values, 0.0)


@Launcher
@triton.jit
def _row_norm_sums(
    dy: tl.tensor,
    saved: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    least_gain: tl.tensor,
    ROUND: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Σ g·x̂ and Σ g of one row, with g = dy·gain."""
    width = width // ALIGN * ALIGN
    row = tl.program_id(0).to(tl.int64)
    mean, rstd = _load_statistics(means, rstds, row, True)
    dy += row * width
    saved += row * width
    products = tl.zeros((BLOCK,), tl.float32)
    totals = tl.zeros((BLOCK,), tl.float32)
    for i in range((width - 1) // BLOCK + 1):
        columns = i * BLOCK + tl.arange(0, BLOCK)
        mask = columns < width
        gain = load_gain(weight, columns, width, ROUND, ONE_PLUS)
        g = load_rounded(dy + columns, mask, None) * gain
        products += g * _normalised(saved + columns, mask, mean, rstd, gain, bias, columns, width, least_gain, ROUND)
        totals += g
    tl.store(sums + 2 * row, tl.sum(products))
    tl.store(sums + 2 * row + 1, tl.sum(totals))


@Launcher
@triton.jit(do_not_specialize=["rows", "programs"])
def _row_norm_backward(
    dy: tl.tensor,
    saved: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    sums: tl.tensor,
    dx: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    width: tl.tensor,
    least_gain: tl.tensor,
    CENTRED: tl.constexpr,
    BIAS_SHARE: tl.constexpr,
    ROUND: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    HOLD_GAIN: tl.constexpr,
) -> None:
    width = width // ALIGN * ALIGN
    program = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)[None, :]
    if sums is not None:
        bands = (width - 1) // (PIECES * BLOCK) + 1
        lanes += program % bands * (PIECES * BLOCK)
        program //= bands
    gains: tl.tuple = ()
    dweight: tl.tuple = ()
    dbias: tl.tuple = ()
    for i in tl.static_range(PIECES):
        gains += (load_gain(weight, i * BLOCK + lanes, width, ROUND, ONE_PLUS),)
        dweight += (tl.zeros((ROWS, BLOCK), tl.float32),)
        dbias += (tl.zeros((ROWS, BLOCK), tl.float32),)

    for tile in tl.range(program, (rows - 1) // ROWS + 1, programs, num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        present = row < rows
        mean, rstd = _load_statistics(means, rstds, row, present)
        products = tl.zeros((ROWS, BLOCK), tl.float32)
        totals = tl.zeros((ROWS, BLOCK), tl.float32)
        held: tl.tuple = ()
        new_dweight: tl.tuple = ()
        new_dbias: tl.tuple = ()
        for i in tl.static_range(PIECES):
            columns = i * BLOCK + lanes
            mask = present & (columns < width)
            at = row * width + columns
            gain = gains[i] if HOLD_GAIN else load_gain(weight, columns, width, ROUND, ONE_PLUS)
            normalised = _normalised(saved + at, mask, mean, rstd, gain, bias, columns, width, least_gain, ROUND)
            grad = load_rounded(dy + at, mask, None)
            g = grad * gain
            products += g * normalised
            totals += g
            held += (g, normalised)
            new_dweight += (dweight[i] + grad * normalised,)
            new_dbias += (dbias[i] + grad,)
        dweight, dbias = new_dweight, new_dbias
        if sums is None:
            product = tl.sum(products, 1, keep_dims=True)
            total = tl.sum(totals, 1, keep_dims=True) if CENTRED else 0.0
        else:
            product = tl.load(sums + 2 * row, present, other=0.0)
            total = tl.load(sums + 2 * row + 1, present, other=0.0) if CENTRED else 0.0
        for i in tl.static_range(PIECES):
            columns = i * BLOCK + lanes
            result = rstd * (held[2 * i] - total / width - held[2 * i + 1] * (product / width))
            tl.store(dx + row * width + columns, result, present & (columns < width))

    if shares is not None:
        for i in tl.static_range(PIECES):
            columns = i * BLOCK + lanes
            share = shares + program.to(tl.int64) * width + columns
            tl.store(share, tl.sum(dweight[i], 0, keep_dims=True), columns < width)
            if BIAS_SHARE:
                share += tl.cast(programs, tl.int64) * width
                tl.store(share, tl.sum(dbias[i], 0, keep_dims=True), columns < width)


@Launcher
@triton.jit(do_not_specialize=["programs"])
def _row_norm_add_shares(
    shares: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    programs: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_bias = tl.program_id(1)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, programs, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        at = (is_bias * programs + row).to(tl.int64) * width + columns[None, :]
        total += tl.load(shares + at, (row < programs) & (columns[None, :] < width), other=0.0)
    if dweight is not None:
        tl.store(dweight + columns, tl.sum(total, 0), (columns < width) & (is_bias == 0))
    if dbias is not None:
        tl.store(dbias + columns, tl.sum(total, 0), (columns < width) & (is_bias == 1))


def backward_schedule(width: int, align: int, sums_per_column: int, element_bytes: int, room: int) -> Schedule:
    """`element_bytes` are read per element, and `room` is the shared memory through which they are prefetched."""
    if width > 12288:
        schedule = Schedule(2, 1024, 1, 4, 3, 4)
    else:
        block, pieces = split_row(width, 256)
        rows = max(1, 2048 // next_power_of_2(width))
        tile = rows * block * pieces
        warps = max(1, min(rows * block // 256, max(4, next_power_of_2(tile) // 512), 16))
        schedule = Schedule(rows, block, pieces, warps, 3, max(1, 16 // warps))
    stage = schedule.rows * schedule.block * schedule.pieces * (element_bytes + 4)
    return schedule._replace(stages=min(schedule.stages, 1 + (room - 8192) // stage))


def backward(
    dy: torch.Tensor,
    saved: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    means: torch.Tensor | None,
    rstds: torch.Tensor,
    width: int,
    least_gain: float | None,
    centred: bool,
    one_plus: bool,
    round_to: torch.dtype | None,
    dtypes: tuple[torch.dtype, torch.dtype | None, torch.dtype | None],
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """dx, and flat dweight and dbias, in `dtypes` (None: not wanted). Given `least_gain`, `saved` is the output."""
    device, rows, align = saved.device, saved.numel() // width, math.gcd(width, 8)
    dx = torch.empty(saved.shape, dtype=dtypes[0], device=device)
    dweight, dbias = [dtype and torch.empty(width, dtype=dtype, device=device) for dtype in dtypes[1:]]
    planes = 2 if dbias is not None else 1 if dweight is not None else 0
    schedule = backward_schedule(width, align, planes, dy.element_size() + saved.element_size(), shared_memory(device))
    bands = cdiv(width, schedule.block * schedule.pieces)
    resident = multiprocessors(device) * schedule.programs_per_multiprocessor
    programs = min(cdiv(rows, schedule.rows), max(1, resident // bands))
    shares = torch.empty((planes, programs, width), dtype=torch.float32, device=device) if planes else None

    inputs = (dy, saved, weight, None if least_gain is None else bias, means, rstds)
    constants = {"ROUND": round_to and DTYPES[round_to], "ONE_PLUS": one_plus, "ALIGN": align}
    sums = None
    if bands > 1:
        sums = torch.empty((rows, 2), dtype=torch.float32, device=device)
        _row_norm_sums(device, (rows,), *inputs, sums, width, least_gain, **constants, BLOCK=4096, num_warps=8)
    _row_norm_backward(
        device,
        (programs * bands,),
        *(*inputs, sums, dx, shares, rows, programs, width, least_gain),
        **constants,
        CENTRED=centred,
        BIAS_SHARE=planes == 2,
        ROWS=schedule.rows,
        BLOCK=schedule.block,
        PIECES=schedule.pieces,
        STAGES=schedule.stages,
        HOLD_GAIN=schedule.block * schedule.pieces <= HOLD_UP_TO,
        num_warps=schedule.warps,
    )
    if planes:
        block = 8 if width <= 256 else 16 if width <= 2048 else 32 if width <= 16384 else 256
        grid = (cdiv(width, block), planes)
        _row_norm_add_shares(device, grid, shares, dweight, dbias, programs, width, ROWS=4096 // block, BLOCK=block)
    return dx, dweight, dbias


HOLD_UP_TO = 8192
