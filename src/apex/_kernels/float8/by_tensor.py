"""Casts up to three matrices into one, with one scale."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.float8 import guessing
from apex._kernels.float8.rounding import as_bytes, rounded, sizes_of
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

TILING = Tiling(64, 128, 8, 3, 1)


@triton.jit
def _differs(
    codes: tl.tensor,
    plain: tl.tensor,
    offset: tl.tensor,
    pitch: tl.tensor,
    tile: tl.tuple,
    shape: tl.tuple,
    COMPARES: tl.constexpr,
) -> tl.tensor:
    differs = True
    if COMPARES:
        differs = tl.max((codes != load_tile(bytes_at(plain, offset), pitch, tile, shape)).to(tl.int32)) > 0
    return differs


@Launcher
@triton.jit(
    do_not_specialize=["rows", "columns", "first_size", "second_size", "third_size", "dim", *guessing.UNSPECIALISED]
)
def _cast_by_tensor(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    plain: tl.tensor,
    turned: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first_size: tl.tensor,
    second_size: tl.tensor,
    third_size: tl.tensor,
    dim: tl.tensor,
    guesses: tl.tensor,
    slot: tl.tensor,
    notes: tl.tensor,
    scale: tl.tensor,
    is_second: tl.tensor,
    COMPARES: tl.constexpr,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    INSTRUCTION: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The parts lie along `dim`. If it COMPARES, the results hold an earlier cast, and only what differs is written."""
    await_previous(EARLY)
    factor, casts = guessing.begin(guesses + slot, notes, scale, is_second, LARGEST, STEP)
    columns, pitch = padded(columns), padded(rows)
    size, start = 0, 0
    for part in range(3):  # not unrolled, and with no constant for their number, so that one compiled form serves all
        source = tl.where(part == 0, first, tl.where(part == 1, second, third))
        extent = tl.where(part == 0, first_size, tl.where(part == 1, second_size, third_size))
        shape = tl.where(dim == 0, extent, rows), padded(tl.where(dim == 0, columns, extent))
        top, left = padded(start * (1 - dim)).to(tl.int64), padded(start * dim).to(tl.int64)
        tiles = tl.cdiv(shape[0], ROWS) * tl.cdiv(shape[1], BLOCK)
        for index in tl.range(tl.program_id(0), tiles * casts, tl.num_programs(0), num_stages=STAGES):
            tile = tile_at(index, shape[1], ROWS, BLOCK)
            values = load_tile(source, shape[1], tile, shape).to(tl.float32)
            size = tl.maximum(size, tl.max(sizes_of(values)))
            codes = rounded(values * factor, MANTISSA, BIAS, INSTRUCTION)
            if _differs(codes, plain, top * columns + left, columns, tile, shape, COMPARES):
                if plain is not None:
                    store_plain(bytes_at(plain, top * columns + left), columns, tile, shape, codes)
                if turned is not None:
                    store_turned(bytes_at(turned, left * pitch + top), pitch, tile, shape, codes)
            if shares is not None:
                store_share(shares + left, columns, tile, shape, values)
        start += extent
    guessing.end(notes, size, is_second)


def cast_by_tensor(
    parts: Sequence[Tensor],
    dim: int,
    format: tuple[torch.dtype, int],
    wanted: tuple[bool, bool, bool],
    guess: tuple[Tensor, int],
    earlier: Sequence[Any],
) -> tuple[Any, ...]:
    sizes, shape, gaps = [part.shape[dim] for part in parts], list(parts[0].shape), 3 - len(parts)
    shape[dim] = sum(sizes)
    plain, turned, scale = earlier
    if plain is None:
        plain, turned, shares = empty_results(parts[0], (shape[0], shape[1]), format[0], wanted, TILING)
    else:
        shares = None
    sources = [part if part.is_contiguous() else part.contiguous() for part in parts]
    memory = (*sources, *sources[:1] * gaps, as_bytes(plain), as_bytes(turned), shares)
    arguments, tiles = (*memory, *shape, *sizes, *[0] * gaps, dim), max(TILING.tiles(*part.shape) for part in parts)
    compares = scale is not None
    scale = guessing.launch_twice(_cast_by_tensor, arguments, tiles, TILING, format, guess, scale, COMPARES=compares)
    return plain, scale, turned, scale, summed(shares)
