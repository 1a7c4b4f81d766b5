"""Layer norm and RMS norm: the backward pass.

A persistent grid strides over the rows. Each program sums its share of the parameters' gradients in registers, and a
second kernel adds the shares in a fixed order, so results repeat bit for bit.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from apex._kernels.column_sums import column_sums
from apex._kernels.launcher import DTYPES, Launcher, cdiv, multiprocessors, next_power_of_2, shared_memory
from apex._kernels.replay import replayed
from apex._kernels.row_norm_forward import lanes_of, load_gain, load_rounded, split_row

HOLD_UP_TO = 8192  # beyond this width the gain is read again for every row, to spare registers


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
    lanes, band = lanes_of(ROWS, BLOCK, ALIGN), 0
    if sums is not None:
        bands = (width - 1) // (PIECES * BLOCK) + 1
        band = program % bands * (PIECES * BLOCK)
        lanes += band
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
            columns = band + i * BLOCK + tl.arange(0, BLOCK)[None, :]
            share = shares + program.to(tl.int64) * width + columns
            tl.store(share, tl.sum(dweight[i], 0, keep_dims=True), columns < width)
            if BIAS_SHARE:
                share += tl.cast(programs, tl.int64) * width
                tl.store(share, tl.sum(dbias[i], 0, keep_dims=True), columns < width)


def backward_schedule(
    width: int, align: int, sums_per_column: int, element_bytes: int, gain_bytes: int, room: int
) -> Schedule:
    """`element_bytes` are read per element and `gain_bytes` per column, through `room` bytes of shared memory."""
    # A multiprocessor's registers hold a row and two running sums per column up to 12288, or one sum up to 16384.
    if width > (12288 if sums_per_column > 1 else 16384):
        block, pieces, rows, warps = 1024, 1, 2, 4
    elif width > 2048:
        (block, pieces), rows = split_row(width, 1024), 1
        warps = min(block // 256, 8 if width <= 6144 else 16)
    else:
        block, pieces, warps = next_power_of_2(width), 1, 4
        rows = min(2048 // block, 256)
    tile_bytes = rows * min(width, block * pieces) * element_bytes
    if align * element_bytes < 8:  # too narrow to prefetch, so only more programs can hide the latency
        return Schedule(rows, block, pieces, warps, 1, max(1, 16 // warps))
    # About 48 KiB in flight saturate a multiprocessor, and more programs only leave more shares to add.
    programs = max(1, min(round(24576 / tile_bytes), 16 // warps))
    stages = max(3, min(1 + round(49152 / (programs * tile_bytes)), 4))
    fitting = 1 + (room - 8192) // (
        rows * block * pieces * (element_bytes + (gain_bytes if block * pieces > HOLD_UP_TO else 0)) + 8 * rows
    )
    return Schedule(rows, block, pieces, warps, min(stages, fitting), programs)


@replayed
def backward(
    dy: torch.Tensor,
    saved: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    means: torch.Tensor | None,
    rstds: torch.Tensor,
    shape: tuple[int, ...],
    least_gain: float | None,
    centred: bool,
    one_plus: bool,
    round_to: torch.dtype | None,
    dtypes: tuple[torch.dtype, torch.dtype | None, torch.dtype | None],
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """dx, dweight and dbias, in `dtypes` (None: not wanted). Given `least_gain`, `saved` is the output."""
    width = math.prod(shape)
    device, rows, align = saved.device, saved.numel() // width, math.gcd(width, 8)
    dx = torch.empty(saved.shape, dtype=dtypes[0], device=device)
    dweight, dbias = [dtype and torch.empty(shape, dtype=dtype, device=device) for dtype in dtypes[1:]]
    planes = 2 if dbias is not None else 1 if dweight is not None else 0
    bias = None if least_gain is None else bias
    sizes = [0 if tensor is None else tensor.element_size() for tensor in (dy, saved, weight, bias)]
    gain_bytes = sizes[2] + sizes[3]
    schedule = backward_schedule(width, align, planes, sizes[0] + sizes[1], gain_bytes, shared_memory(device))
    bands = cdiv(width, schedule.block * schedule.pieces)
    resident = multiprocessors(device) * schedule.programs_per_multiprocessor
    programs = min(cdiv(rows, schedule.rows), max(1, resident // bands))
    shares = torch.empty((planes, programs, width), dtype=torch.float32, device=device) if planes else None

    inputs = (dy, saved, weight, bias, means, rstds)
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
    if shares is not None:
        column_sums(shares, dweight, dbias)
    return dx, dweight, dbias
