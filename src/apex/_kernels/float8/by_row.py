"""Casts a matrix with a scale for each row, and its transpose with one for each of its own."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.float8.rounding import as_bytes, exponent_for, format_of, power_of_2, rounded, scale_for, sizes_of
from apex._kernels.float8.tiles import (
    Tiling,
    bytes_at,
    empty_results,
    load_tile,
    padded,
    store_plain,
    store_share,
    store_turned,
    summed,
    tile_at,
)
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher

TILING = Tiling(64, 128, 8, 0, 1)  # a program for each tile


@Launcher
@triton.jit(do_not_specialize=["rows", "columns"])
def _largest_by_row(
    source: tl.tensor,
    sizes: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`sizes` has those of the columns, and then of the rows. A maximum does not depend on the order of its terms."""
    await_previous(EARLY)
    shape = rows, padded(columns)
    tile = tile_at(tl.program_id(0), shape[1], ROWS, BLOCK)
    values = load_tile(source, shape[1], tile, shape).to(tl.float32)
    tl.atomic_max(sizes + tile[2], tl.max(sizes_of(values), 0), tile[2] < columns, sem="relaxed")
    tl.atomic_max(sizes + columns + tile[1], tl.max(sizes_of(values), 1), tile[1] < rows, sem="relaxed")
    if shares is not None:
        store_share(shares, shape[1], tile, shape, values)


@triton.jit
def _factors(
    sizes: tl.tensor, scales: tl.tensor, at: tl.tensor, count: tl.tensor, is_first: tl.tensor, LARGEST: tl.constexpr
) -> tl.tensor:
    size = tl.load(sizes + at, at < count, other=0)
    exponent = exponent_for(size, LARGEST, 1)
    tl.store(scales + at, scale_for(size, exponent), (at < count) & is_first)
    return power_of_2(exponent)


@Launcher
@triton.jit(do_not_specialize=["rows", "columns"])
def _cast_by_row(
    source: tl.tensor,
    sizes: tl.tensor,
    plain: tl.tensor,
    plain_scales: tl.tensor,
    turned: tl.tensor,
    turned_scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    INSTRUCTION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    shape = rows, padded(columns)
    tile = tile_at(tl.program_id(0), shape[1], ROWS, BLOCK)
    values = load_tile(source, shape[1], tile, shape).to(tl.float32)
    if plain is not None:
        is_first = tl.program_id(0) % tl.cdiv(columns, BLOCK) == 0
        by_row = _factors(sizes + columns, plain_scales, tile[1], rows, is_first, LARGEST)[:, None]
        store_plain(bytes_at(plain, 0), shape[1], tile, shape, rounded(values * by_row, MANTISSA, BIAS, INSTRUCTION))
    if turned is not None:
        by_column = _factors(sizes, turned_scales, tile[2], columns, tile[0] == 0, LARGEST)[None, :]
        store_turned(
            bytes_at(turned, 0), padded(rows), tile, shape, rounded(values * by_column, MANTISSA, BIAS, INSTRUCTION)
        )


def cast_by_row(source: Tensor, dtype: torch.dtype, wanted: tuple[bool, bool, bool]) -> tuple[Any, ...]:
    (rows, columns), source = source.shape, source.contiguous()
    plain, turned, shares = empty_results(source, (rows, columns), dtype, wanted, TILING)
    scales = [m if m is None else m.new_empty((m.shape[0], 1), dtype=torch.float32) for m in (plain, turned)]
    sizes, grid = source.new_zeros(columns + rows, dtype=torch.int32), (TILING.tiles(rows, columns),)
    _largest_by_row(source.device, grid, source, sizes, shares, rows, columns, **TILING.constants())
    results = as_bytes(plain), scales[0], as_bytes(turned), scales[1]
    _cast_by_row(source.device, grid, source, sizes, *results, rows, columns, **format_of(dtype), **TILING.constants())
    return plain, scales[0], turned, scales[1], summed(shares)
