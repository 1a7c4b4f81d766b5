"""Rotary position embedding of a strided (tokens, batch, heads, features) tensor, and its adjoint."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cache_bytes, cdiv, next_power_of_2


@triton.jit
def _position_in_sequence(token: tl.tensor, bounds: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """By binary search for the last boundary at or before each token. Tokens outside every sequence get 0."""
    low = tl.zeros(token.shape, tl.int32)
    size = sequences + 1
    while size > 1:
        half = size // 2
        low = tl.where(tl.load(bounds + low + half) <= token, low + half, low)
        size -= half
    return tl.where(low < sequences, tl.maximum(token - tl.load(bounds + low), 0), 0)


@triton.jit
def _load_factors(cos: tl.tensor, sin: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Without `sin`, `cos` holds angles. A position past the table's end gives NaN, never a wild read."""
    first = tl.where(mask, tl.load(cos + at, mask).to(tl.float32), float("nan"))
    second = tl.sin(first) if sin is None else tl.load(sin + at, mask).to(tl.float32)
    return tl.cos(first) if sin is None else first, second


_SIZES = ["tokens", "batch", "heads", "every", "period", "length", "sequences"]
_STRIDES = ["x_token", "x_batch", "x_head", "y_token", "y_batch", "y_head"]


@Launcher
@triton.jit(do_not_specialize=_SIZES + _STRIDES)
def _rope(
    x: tl.tensor,
    y: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    bounds: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    every: tl.tensor,
    period: tl.tensor,
    length: tl.tensor,
    sequences: tl.tensor,
    x_token: tl.tensor,
    x_batch: tl.tensor,
    x_head: tl.tensor,
    x_feature: tl.tensor,
    y_token: tl.tensor,
    y_batch: tl.tensor,
    y_head: tl.tensor,
    ADJOINT: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    ALIGN: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
    EVICTION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row is one head of one token. Strides but `x_feature` are in units of ALIGN, which allows wide accesses."""
    await_previous(EARLY)
    bands = tl.cdiv(batch * heads, ROWS)
    token = (tl.program_id(0) // bands).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    row = tl.program_id(0) % bands * ROWS + tl.arange(0, ROWS)[None, :, None]
    sample, head = (row // heads).to(tl.int64), (row % heads).to(tl.int64)
    present = (token < tokens) & (row < batch * heads)
    x += (token * x_token + sample * x_batch + head * x_head) * ALIGN
    y += (token * y_token + sample * y_batch + head * y_head) * ALIGN

    lane = tl.arange(0, HALF_BLOCK)[None, None, :]
    mask = present & (lane < HALF)
    u = tl.load(x + lane.to(tl.int64) * x_feature, mask, eviction_policy=EVICTION).to(tl.float32)
    v = tl.load(x + (HALF + lane).to(tl.int64) * x_feature, mask, eviction_policy=EVICTION).to(tl.float32)
    position = token
    if bounds is not None:
        position = _position_in_sequence(token, bounds, sequences)
    elif every is not None:
        position = token // every % period
    at, known = position * (2 * HALF) + lane, (position < length) & (lane < HALF)
    cos_u, sin_u = _load_factors(cos, sin, at, known)
    cos_v, sin_v = _load_factors(cos, sin, at + HALF, known)
    if ADJOINT:
        sin_u, sin_v = -sin_v, -sin_u
    tl.store(y + lane, u * cos_u - v * sin_u, mask, eviction_policy=EVICTION)
    tl.store(y + HALF + lane, v * cos_v + u * sin_v, mask, eviction_policy=EVICTION)

    if REST > 0:
        rest = 2 * HALF + tl.arange(0, REST_BLOCK)[None, None, :]
        copied = present & (rest < 2 * HALF + REST)
        tl.store(y + rest, tl.load(x + rest.to(tl.int64) * x_feature, copied), copied)


def tile_and_warps(rows: int, width: int, is_packed: bool, is_odd: bool) -> tuple[int, int]:
    """The elements and warps of a program, for tokens of `rows` heads, each padded to `width`.

    Warps repeat each other's sines, so there are few. With few heads the tables outweigh x, so the tile is smaller.
    """
    if (is_packed or is_odd) and width <= 1024:  # warps would also repeat the search; narrow accesses fill registers
        return 1024, 1
    return max(2048 if rows >= 8 else 1024, width), max(2, width // 1024)


def _rotate(
    x: torch.Tensor,
    y: torch.Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    cos: torch.Tensor,
    sin: torch.Tensor | None,
    adjoint: bool,
    bounds: torch.Tensor | None = None,
    cycle: tuple[int, int] | tuple[None, None] = (None, None),
) -> None:
    """Write into `y`. `strides` are x's four, then y's first three. The tables are contiguous, a row per position.

    A token's position is its index, or its index within its sequence of `bounds`, or `index // cycle[0] % cycle[1]`.
    """
    tokens, batch, heads, features = shape
    x_token, x_batch, x_head, x_feature, y_token, y_batch, y_head = strides
    half = cos.shape[-1] // 2
    rest = features - 2 * half
    align = math.gcd(x_token, x_batch, x_head, y_token, y_batch, y_head, 8)
    half_block, rest_block = next_power_of_2(half), next_power_of_2(rest)
    width = max(2 * half_block, rest_block)
    tile, warps = tile_and_warps(batch * heads, width, bounds is not None, half % 4 != 0)
    tile_rows = tile // width
    rows = min(tile_rows, next_power_of_2(batch * heads))
    _rope(
        x.device,
        (cdiv(tokens, tile_rows // rows) * cdiv(batch * heads, rows),),
        *(x, y, cos, sin, bounds, tokens, batch, heads, *cycle, cos.numel() // (2 * half)),
        None if bounds is None else bounds.numel() - 1,
        *(x_token // align, x_batch // align, x_head // align, x_feature),
        *(y_token // align, y_batch // align, y_head // align),
        ADJOINT=adjoint,
        HALF=half,
        REST=rest,
        ALIGN=align,
        TOKENS=tile_rows // rows,
        ROWS=rows,
        HALF_BLOCK=half_block,
        REST_BLOCK=rest_block,
        EVICTION="evict_first" if y.nbytes > cache_bytes(x.device) else "",  # no later kernel would find it there
        num_warps=warps,
    )


def rope(
    kind: str,
    transposed: bool,
    image_size: Sequence[int],
    adjoint: bool,
    x: torch.Tensor,
    *given: torch.Tensor | None,
) -> torch.Tensor:
    """The first three arguments and the tables `given` are the fields of `_ops.rope.layouts.Layout`."""
    tables: list[Any] = [None if table is None else table.contiguous() for table in given]
    heads, features = x.shape[-2:]
    row = heads * features
    if kind == "sequences":
        strides = (row, x.shape[0] * row, features) if transposed else (x.shape[1] * row, row, features)
        y = x.new_empty_strided(x.shape, (*strides, 1))
        _rotate(x, y, x.shape, (*x.stride(), *strides), tables[0], tables[1], adjoint)
        return y
    y = x.new_empty(x.shape)
    if kind == "packed":
        all_strides = (x.stride(0), 0, x.stride(1), x.stride(2), row, 0, features)
        _rotate(x, y, (x.shape[0], 1, heads, features), all_strides, tables[0], None, adjoint, tables[2])
        return y
    (height, width), half = map(int, image_size), features // 2
    shape = (height * width, x.shape[0], heads, half)
    all_strides = (x.stride(1), x.stride(0), x.stride(2), x.stride(3), row, height * width * row, features)
    _rotate(x, y, shape, all_strides, tables[0], tables[1], adjoint, cycle=(width, height))
    _rotate(x[..., half:], y[..., half:], shape, all_strides, tables[2], tables[3], adjoint, cycle=(1, width))
    return y
