"""The pass between an MLP's products, each way, with 8-bit results. Each row of `first` has both halves."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.elementwise.activations import between
from apex._kernels.float8 import guessing
from apex._kernels.float8.rounding import as_bytes, format_of, rounded, sizes_of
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

FORWARD, BACKWARD = Tiling(16, 256, 8, 6, 1), Tiling(64, 64, 8, 2, 1)


@triton.jit
def _halves(first: tl.tensor, tile: tl.tuple, shape: tl.tuple, HALVES: tl.constexpr) -> tl.tuple:
    a = load_tile(first, HALVES * shape[1], tile, shape).to(tl.float32)
    return a, a if HALVES == 1 else load_tile(first + shape[1], HALVES * shape[1], tile, shape).to(tl.float32)


@Launcher
@triton.jit(do_not_specialize=["tiles", "rows", "width", *guessing.UNSPECIALISED])
def _cast_hidden(
    first: tl.tensor,
    plain: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    guesses: tl.tensor,
    slot: tl.tensor,
    notes: tl.tensor,
    scale: tl.tensor,
    is_second: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    HALVES: tl.constexpr,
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
    await_previous(EARLY)
    factor, casts = guessing.begin(guesses + slot, notes, scale, is_second, LARGEST, STEP)
    shape, size = (rows, padded(width)), 0
    for index in tl.range(tl.program_id(0), tiles * casts, tl.num_programs(0), num_stages=STAGES):
        tile = tile_at(index, shape[1], ROWS, BLOCK)
        a, b = _halves(first, tile, shape, HALVES)
        hidden = between(a, b, 0.0, ACTIVATION, FORM)[0]
        size = tl.maximum(size, tl.max(sizes_of(hidden)))
        store_plain(bytes_at(plain, 0), shape[1], tile, shape, rounded(hidden * factor, MANTISSA, BIAS, INSTRUCTION))
    guessing.end(notes, size, is_second)


@Launcher
@triton.jit(do_not_specialize=["tiles", "rows", "width", *guessing.UNSPECIALISED])
def _cast_before_hidden(
    dh: tl.tensor,
    first: tl.tensor,
    hidden_scale: tl.tensor,
    hidden_turned: tl.tensor,
    plain: tl.tensor,
    turned: tl.tensor,
    shares: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    guesses: tl.tensor,
    slot: tl.tensor,
    notes: tl.tensor,
    scale: tl.tensor,
    is_second: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    HALVES: tl.constexpr,
    HIDDEN_MANTISSA: tl.constexpr,
    HIDDEN_BIAS: tl.constexpr,
    HIDDEN_INSTRUCTION: tl.constexpr,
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
    await_previous(EARLY)
    factor, casts = guessing.begin(guesses + slot, notes, scale, is_second, LARGEST, STEP)
    shape, size, pitch = (rows, padded(width)), 0, padded(rows).to(tl.int64)
    hidden_factor = tl.div_rn(1.0, tl.load(hidden_scale))
    for index in tl.range(tl.program_id(0), tiles * casts, tl.num_programs(0), num_stages=STAGES):
        tile = tile_at(index, shape[1], ROWS, BLOCK)
        a, b = _halves(first, tile, shape, HALVES)
        found = between(a, b, load_tile(dh, shape[1], tile, shape).to(tl.float32), ACTIVATION, FORM)
        sizes = sizes_of(found[1]) if HALVES == 1 else tl.maximum(sizes_of(found[1]), sizes_of(found[2]))
        size = tl.maximum(size, tl.max(sizes))
        if hidden_turned is not None:
            hidden = rounded(found[0] * hidden_factor, HIDDEN_MANTISSA, HIDDEN_BIAS, HIDDEN_INSTRUCTION)
            store_turned(bytes_at(hidden_turned, 0), pitch, tile, shape, hidden)
        for half in tl.static_range(HALVES):
            codes, left = rounded(found[1 + half] * factor, MANTISSA, BIAS, INSTRUCTION), half * shape[1]
            if plain is not None:
                store_plain(bytes_at(plain, left), HALVES * shape[1], tile, shape, codes)
            if turned is not None:
                store_turned(bytes_at(turned, left * pitch), pitch, tile, shape, codes)
            if shares is not None:
                store_share(shares + left, HALVES * shape[1], tile, shape, found[1 + half])
    guessing.end(notes, size, is_second)


def _constants(form: str, activation: str) -> dict[str, Any]:
    return {"ACTIVATION": activation, "FORM": form, "HALVES": 1 if form == "plain" else 2}


def cast_hidden(
    first: Tensor, form: str, activation: str, format: tuple[torch.dtype, int], guess: tuple[Tensor, int]
) -> tuple[Tensor, Tensor]:
    constants = _constants(form, activation)
    shape = first.shape[0], first.shape[1] // constants["HALVES"]
    plain, tiles = first.new_empty(shape, dtype=format[0]), FORWARD.tiles(*shape)
    arguments = first, as_bytes(plain), tiles, *shape
    return plain, guessing.launch_twice(_cast_hidden, arguments, tiles, FORWARD, format, guess, None, **constants)


def cast_before_hidden(
    dh: Tensor,
    first: Tensor,
    form: str,
    activation: str,
    hidden_dtype: torch.dtype | None,
    hidden_scale: Tensor,
    format: tuple[torch.dtype, int],
    wanted: tuple[bool, bool, bool],
    guess: tuple[Tensor, int],
) -> tuple[Any, ...]:
    (rows, width), tiles = dh.shape, BACKWARD.tiles(*dh.shape)
    plain, turned, shares = empty_results(first, (rows, first.shape[1]), format[0], wanted, BACKWARD)
    hidden: Any = hidden_dtype and empty_results(first, (rows, width), hidden_dtype, (False, True), BACKWARD)[1]
    of_hidden = {
        f"HIDDEN_{name}": format_of(hidden_dtype or format[0])[name] for name in ("MANTISSA", "BIAS", "INSTRUCTION")
    }
    arguments = dh, first, hidden_scale, *map(as_bytes, (hidden, plain, turned)), shares, tiles, rows, width
    constants = _constants(form, activation) | of_hidden
    scale = guessing.launch_twice(_cast_before_hidden, arguments, tiles, BACKWARD, format, guess, None, **constants)
    return hidden, (plain, scale, turned, scale, summed(shares))
