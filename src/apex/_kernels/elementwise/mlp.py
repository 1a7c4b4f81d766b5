"""The pass between an MLP's products, each way.

`first` and `second` are the contiguous matrices of pre-activations. There is no `second` in a plain MLP, nor in a
joined one, where each row of `first` holds both halves. The forms are those of `apex._ops.mlp.checks`.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.column_sums import column_sums
from apex._kernels.elementwise.activations import between
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors, next_power_of_2, own_warps

MOST_LANES = 65535  # the limit of a grid's second dimension


@triton.jit
def _load(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask, other=0.0).to(tl.float32)


@triton.jit
def _tile(
    tile: tl.tensor, columns: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the rows of a tile start, and its mask."""
    row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row * width, (row < rows) & (columns[None, :] < width)


@Launcher
@triton.jit(do_not_specialize=["rows", "width"])
def _mlp_forward(
    first: tl.tensor,
    second: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    HALVES: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    width = width // ALIGN * ALIGN  # tells the compiler how wide an access may be
    if HALVES == 2:
        second = first + width
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for tile in range(tl.program_id(1), (rows - 1) // ROWS + 1, tl.num_programs(1)):
        start, mask = _tile(tile, columns, rows, width, ROWS)
        at = start * HALVES + columns[None, :]
        a = _load(first + at, mask)
        b = a if FORM == "plain" else _load(second + at, mask)
        tl.store(hidden + start + columns[None, :], between(a, b, 0.0, ACTIVATION, FORM)[0], mask)


@triton.jit
def _sum_band(
    matrix: tl.tensor,
    share: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(1), (rows - 1) // ROWS + 1, tl.num_programs(1)):
        start, mask = _tile(tile, columns, rows, width, ROWS)
        total += _load(matrix + start + columns[None, :], mask)
    tl.store(share + columns, tl.sum(total, 0), columns < width)


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "dy_width"])
def _mlp_backward(
    dh: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    dfirst: tl.tensor,
    dsecond: tl.tensor,
    dy: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    dy_width: tl.tensor,
    RECOMPUTE: tl.constexpr,
    DY_ALIGN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    HALVES: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row of `shares` has the sums of `dfirst`, `dsecond` and `dy` side by side. The last bands sum `dy`."""
    await_previous(EARLY)
    width, dy_width = width // ALIGN * ALIGN, dy_width // DY_ALIGN * DY_ALIGN
    if HALVES == 2:
        second, dsecond = first + width, dfirst + width
    band = tl.program_id(0).to(tl.int64)
    if shares is not None:
        dy_start = width if FORM == "plain" else 2 * width
        shares += tl.program_id(1).to(tl.int64) * (dy_start + dy_width)
    if dy is not None:
        dy_band = band - tl.cdiv(width, BLOCK)
        if dy_band >= 0:
            _sum_band(dy, shares + dy_start, dy_band * BLOCK + tl.arange(0, BLOCK), rows, dy_width, ROWS, BLOCK)
            return
    columns = band * BLOCK + tl.arange(0, BLOCK)
    sum_a, sum_b = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(1), (rows - 1) // ROWS + 1, tl.num_programs(1)):
        start, mask = _tile(tile, columns, rows, width, ROWS)
        at, dh_at = start * HALVES + columns[None, :], dh + start + columns[None, :]
        a = _load(first + at, mask)
        b = a if FORM == "plain" else _load(second + at, mask)
        hidden, da, db = between(a, b, _load(dh_at, mask), ACTIVATION, FORM)
        tl.store(dfirst + at, da, mask)
        sum_a += da
        if FORM != "plain":
            tl.store(dsecond + at, db, mask)
            sum_b += db
        if RECOMPUTE:
            tl.store(dh_at, hidden, mask)
    if shares is not None:
        tl.store(shares + columns, tl.sum(sum_a, 0), columns < width)
        if FORM != "plain":
            tl.store(shares + width + columns, tl.sum(sum_b, 0), columns < width)


class Tiling(NamedTuple):
    elements: int
    block: int  # the most columns
    warps: int
    # For each multiprocessor, where columns are summed. Otherwise each tile has its own program.
    programs: int = 0


def tiling(form: str, is_backward: bool, sums: bool) -> Tiling:
    """For 16-bit elements and aligned rows. A thread has 32 bytes or more in flight, and few enough registers."""
    if sums:
        return Tiling(2048 if form == "plain" else 1024, 128, 4, 16)
    return Tiling(2048 if form == "plain" and not is_backward else 1024, 256, 4)


def _halves(form: str) -> int:
    return 1 if form in ("plain", "separate") else 2


def _plan(
    first: Tensor, second: Tensor | None, hidden: Tensor, form: str, is_backward: bool, sums: bool
) -> tuple[tuple[int, int], tuple[int, int], dict[str, Any]]:
    """The grid, the rows and the width as the kernel is to see them, and the constants."""
    (rows, width), halves = hidden.shape, _halves(form)
    shapes = [tuple(before.shape) for before in (first, second) if before is not None]
    if shapes != [(rows, halves * width)] * (2 if form == "separate" else 1):
        raise RuntimeError(f"the pre-activations have shapes {shapes}, but the hidden layer has {(rows, width)}.")
    elements, block, warps, programs = tiling(form, is_backward, sums)
    if halves == 1 and not sums:  # nothing depends on the column, so all is one row
        rows, width, block = 1, rows * width, elements
    else:
        if width % 8:  # each element takes an address
            elements = min(elements, 128 * warps)
        block = min(block, next_power_of_2(width))
    bands, lanes = cdiv(width, block), min(cdiv(rows, elements // block), MOST_LANES)
    if sums:  # with 64 rows to a lane, the shares stay a small part of the traffic
        lanes = min(lanes, cdiv(rows, 64), cdiv(programs * multiprocessors(first.device), bands))
    constants = {"FORM": form, "HALVES": halves, "ALIGN": math.gcd(width, 8), "ROWS": elements // block, "BLOCK": block}
    return (bands, lanes), (rows, width), constants | {"num_warps": own_warps(warps, _load)}


def forward(first: Tensor, second: Tensor | None, form: str, activation: str) -> Tensor:
    """The hidden activation."""
    hidden = first.new_empty((first.shape[0], first.shape[1] // _halves(form)))
    grid, sizes, constants = _plan(first, second, hidden, form, False, False)
    _mlp_forward(first.device, grid, first, second, hidden, *sizes, ACTIVATION=activation, **constants)
    return hidden


def backward(
    dh: Tensor,
    first: Tensor,
    second: Tensor | None,
    dy: Tensor | None,
    form: str,
    activation: str,
    recompute: bool,
    sums: bool,
    overwrite: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of `first` and `second`, which take their place if `overwrite`. Then four that may be None:

    If `recompute`, the hidden activation, in the place of `dh`. If `sums`, the column sums of those two and of `dy`.
    """
    (bands, lanes), sizes, constants = _plan(first, second, dh, form, True, sums)
    dfirst, dsecond = first, second
    if not overwrite:
        dfirst, dsecond = torch.empty_like(first), None if second is None else torch.empty_like(second)
    dy_width = 0 if dy is None else dy.shape[1]
    widths = [first.shape[1], 0 if second is None else second.shape[1], dy_width]
    shares = dh.new_empty((1, lanes, sum(widths)), dtype=torch.float32) if sums else None
    _mlp_backward(
        dh.device,
        (bands + cdiv(dy_width, constants["BLOCK"]), lanes),
        *(dh, first, second, dfirst, dsecond, dy, shares, *sizes, dy_width),
        RECOMPUTE=recompute,
        DY_ALIGN=math.gcd(dy_width, 8),
        ACTIVATION=activation,
        **constants,
    )
    totals: list[Tensor | None] = [None] * 3
    if shares is not None:
        column_sums(shares, joined := dh.new_empty(sum(widths)))
        totals = [total if width else None for total, width in zip(joined.split_with_sizes(widths), widths)]
    return dfirst, dsecond, dh if recompute else None, *totals
