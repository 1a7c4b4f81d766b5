"""softmax(scale · x) over the rows of a contiguous tensor: plain, under a mask, or causal.

A row that fits in registers is read once. A `LONG` one is read twice, the second time mostly from the L2 cache.
"""

import math

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv
from apex._kernels.row_softmax.tiles import (
    LOWEST,
    Tiling,
    absorb,
    constants,
    cut,
    exp,
    exponentials,
    reduce_parts,
    row_max,
    row_sum,
    rows_of,
    tile_rows,
)


@triton.jit
def _locate(rows: tl.tensor, width: tl.tensor, CAUSAL: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows, their offsets, which exist, and how many leading columns each may see."""
    row, present = rows_of(tl.program_id(0), rows, ROWS)
    seen = (row % width + 1).to(width.dtype) if CAUSAL else width
    return row, row.to(tl.int64) * width, present, seen


@triton.jit
def _load_scores(x: tl.tensor, mask_rows: tl.tensor, parts: tl.tuple, scale: tl.tensor) -> tl.tuple:
    """The scores, and for each part 1 where the mask shows one."""
    scores: tl.tuple = ()
    shown: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        columns, offsets, _, read = parts[i]
        score = tl.load(x + offsets, read, other=0.0).to(tl.float32) * scale
        if mask_rows is not None:
            hidden = tl.load(mask_rows + columns, read, other=1) != 0
            score = tl.where(hidden, -10000.0, score)
            shown += (tl.where(hidden, 0.0, 1.0),)
        scores += (tl.where(read, score, float("-inf")),)
    return scores, shown


@triton.jit
def _store(
    target: tl.tensor,
    parts: tl.tuple,
    values: tl.tuple,
    factor: tl.tensor,
    scalar_factor: tl.tensor,
    PIECES: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    for i in tl.static_range(len(parts)):
        _, offsets, inside, read = parts[i]
        result = values[i] * (factor if i < PIECES else scalar_factor)
        if CAUSAL:
            result = tl.where(read, result, 0.0)
        tl.store(target + offsets, result, inside)


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "heads", "queries", "batch_stride", "head_stride", "query_stride"])
def _scaled_softmax_forward(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    mask: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    query_stride: tl.tensor,
    CAUSAL: tl.constexpr,
    LONG: tl.constexpr,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    row, start, present, seen = _locate(rows, width, CAUSAL, ROWS)
    if mask is not None:
        matrix = row // queries
        offset = (matrix // heads).to(tl.int64) * batch_stride + (matrix % heads).to(tl.int64) * head_stride
        offset += (row % queries).to(tl.int64) * query_stride
        mask += offset if EDGES else offset // ALIGN * ALIGN
    top = tl.full((ROWS, 1), LOWEST, tl.float32)
    if LONG:
        total = tl.zeros((ROWS, 1), tl.float32)
        any_shown = tl.zeros((ROWS, 1), tl.float32)
        for at in range(0, tl.max(seen) if CAUSAL else width, BLOCK * PIECES):
            parts = cut(start, width, present, seen, at, ALIGN, EDGES, BLOCK, PIECES, True, CAUSAL)
            scores, shown = _load_scores(x, mask, parts, scale)
            top, total = absorb(scores, top, total, PIECES)
            if mask is not None:
                any_shown = tl.maximum(any_shown, row_max(shown, PIECES))
        factor = (1.0 if mask is None else any_shown) / total
        for at in range(0, width, BLOCK * PIECES):
            parts = cut(start, width, present, seen, at, ALIGN, EDGES, BLOCK, PIECES, True, CAUSAL)
            scores, shown = _load_scores(x, mask, parts, scale)
            _store(y, parts, exponentials(scores, top, top, PIECES), factor, factor, PIECES, CAUSAL)
    else:
        parts = cut(start, width, present, seen, 0, ALIGN, EDGES, BLOCK, PIECES, True, CAUSAL)
        scores, shown = _load_scores(x, mask, parts, scale)
        any_shown = 1.0 if mask is None else row_max(shown, PIECES)
        if len(parts) == PIECES:
            top = tl.maximum(top, row_max(scores, PIECES))
            weights = exponentials(scores, top, top, PIECES)
            factor = any_shown / row_sum(weights, PIECES)
            scalar_factor = factor
        else:  # under a common maximum, the compiler would move the pieces to the threads of the scalar parts and back
            scalar_top = tl.maximum(top, reduce_parts(scores, PIECES, len(parts), True))
            top = tl.maximum(top, reduce_parts(scores, 0, PIECES, True))
            weights = exponentials(scores, top, scalar_top, PIECES)
            share, scalar_share = exp(tl.minimum(top - scalar_top, 0.0)), exp(tl.minimum(scalar_top - top, 0.0))
            total = share * reduce_parts(weights, 0, PIECES, False)
            total += scalar_share * reduce_parts(weights, PIECES, len(parts), False)
            factor, scalar_factor = any_shown / total * share, any_shown / total * scalar_share
        _store(y, parts, weights, factor, scalar_factor, PIECES, CAUSAL)


@triton.jit
def _load_products(dy: tl.tensor, y: tl.tensor, parts: tl.tuple) -> tl.tuple:
    """y and dy · y."""
    probabilities: tl.tuple = ()
    products: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        _, offsets, _, read = parts[i]
        probability = tl.load(y + offsets, read, other=0.0).to(tl.float32)
        probabilities += (probability,)
        products += (tl.load(dy + offsets, read, other=0.0).to(tl.float32) * probability,)
    return probabilities, products


@triton.jit
def _centre(probabilities: tl.tuple, products: tl.tuple, total: tl.tensor) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(len(products)):
        results += (products[i] - probabilities[i] * total,)
    return results


@Launcher
@triton.jit(do_not_specialize=["rows", "width"])
def _scaled_softmax_backward(
    dy: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    LONG: tl.constexpr,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    _, start, present, seen = _locate(rows, width, CAUSAL, ROWS)
    if LONG:
        total = tl.zeros((ROWS, 1), tl.float32)
        for at in range(0, tl.max(seen) if CAUSAL else width, BLOCK * PIECES):
            parts = cut(start, width, present, seen, at, ALIGN, EDGES, BLOCK, PIECES, True, CAUSAL)
            total += row_sum(_load_products(dy, y, parts)[1], PIECES)
        for at in range(0, width, BLOCK * PIECES):
            parts = cut(start, width, present, seen, at, ALIGN, EDGES, BLOCK, PIECES, True, CAUSAL)
            probabilities, products = _load_products(dy, y, parts)
            _store(dx, parts, _centre(probabilities, products, total), scale, scale, PIECES, CAUSAL)
    else:
        parts = cut(start, width, present, seen, 0, ALIGN, EDGES, BLOCK, PIECES, True, CAUSAL)
        probabilities, products = _load_products(dy, y, parts)
        _store(dx, parts, _centre(probabilities, products, row_sum(products, PIECES)), scale, scale, PIECES, CAUSAL)


def softmax_tiling(width: int, pitch: int, element_bytes: int, causal: bool) -> Tiling:
    """16 warps hold 16384 elements. A longer row goes in shorter steps, so that several programs share a processor."""
    longest_step = 16384 if width < 16384 + 16 // element_bytes else 8192
    if not (causal and width < 128):
        return tile_rows(width, pitch, element_bytes, longest_step)
    # Most of the work is then the scalar part's: it must not have more lanes than the row has threads, nor many rows.
    tiling = tile_rows(width, math.gcd(pitch, 4), element_bytes, longest_step)
    return tiling._replace(rows=min(tiling.rows, 32)) if tiling.align == 4 and tiling.pieces > 1 else tiling


def forward(x: torch.Tensor, mask: torch.Tensor | None, scale: float, causal: bool) -> torch.Tensor:
    """A mask is uint8, has the four dimensions of `x`, and is contiguous along the last."""
    width = pitch = x.shape[-1]
    masking: tuple[torch.Tensor | int | None, ...] = (None,) * 6
    if mask is not None:
        strides = [stride if size > 1 else 0 for size, stride in zip(mask.shape[:3], mask.stride())]
        masking, pitch = (mask, x.shape[1], x.shape[2], *strides), math.gcd(width, *strides)
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    rows, tiling = x.numel() // width, softmax_tiling(width, pitch, x.element_size(), causal)
    grid, options = (cdiv(rows, tiling.rows),), {"CAUSAL": causal, "LONG": tiling.steps(width) > 1}
    _scaled_softmax_forward(x.device, grid, x, y, rows, width, scale, *masking, **options, **constants(tiling))
    return y


def backward(dy: torch.Tensor, y: torch.Tensor, scale: float, causal: bool) -> torch.Tensor:
    width = y.shape[-1]
    dx = torch.empty_like(y, memory_format=torch.contiguous_format)
    rows, tiling = y.numel() // width, softmax_tiling(width, width, y.element_size(), causal)
    grid, options = (cdiv(rows, tiling.rows),), {"CAUSAL": causal, "LONG": tiling.steps(width) > 1}
    _scaled_softmax_backward(y.device, grid, dy, y, dx, rows, width, scale, **options, **constants(tiling))
    return dx
