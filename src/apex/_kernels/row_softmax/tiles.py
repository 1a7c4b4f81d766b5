"""How the row-softmax kernels cut rows into tiles, so that rows of any width get 128-bit accesses.

A row is an interior of whole, aligned vectors, and a scalar edge at each end. No access leaves the row.
"""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from apex._kernels.launch.launcher import cdiv, next_power_of_2, own_warps

# A running maximum starts here, not at -inf, so that a stretch of -inf never gives -inf - -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)

# Narrower rows are mostly edge, so they take the widest access that their alignment allows.
EDGES_FROM = 64  # or twice that, if the access is 8 bytes


class Tiling(NamedTuple):
    """One step of a program covers `rows` rows by `pieces` blocks. Accesses are `align` elements wide."""

    align: int
    edges: bool
    rows: int
    block: int
    pieces: int
    warps: int

    def steps(self, width: int) -> int:
        return cdiv(width // self.align * self.align, self.block * self.pieces)


@functools.cache
def constants(tiling: Tiling) -> dict[str, int]:
    """A tiling counts warps of 32 threads. With twice the threads, as on AMD, each would get half a vector."""
    warps = own_warps(tiling.warps, exp)
    return dict(zip(("ALIGN", "EDGES", "ROWS", "BLOCK", "PIECES"), tiling), num_warps=warps)


@functools.lru_cache(maxsize=4096)
def tile_rows(width: int, pitch: int, element_bytes: int, longest_step: int, least_bytes: int = 32) -> Tiling:
    """For rows that start at multiples of `pitch`. A block has `least_bytes` at least: stores want whole sectors.

    A thread takes about four vectors of one row, which keeps loads in flight and reductions within few threads.
    """
    vector = 16 // element_bytes
    align = math.gcd(width, pitch, vector)
    edges = align < vector and width >= EDGES_FROM * (2 if align * element_bytes == 8 else 1)
    if edges:
        align = vector
    interior = min(width // align * align, longest_step)
    whole = next_power_of_2(interior)
    least = vector * vector if edges else max(align, least_bytes // element_bytes)
    block = max(whole // 4, min(whole, least))
    pieces = cdiv(interior, block)
    warps = min(max(4, block // (32 * vector)), 16)
    repeats = max(1, 2 * vector // (align * next_power_of_2(pieces)))
    return Tiling(align, edges, max(1, min(32 * warps * align * repeats // block, 512)), block, pieces, warps)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` without the instructions that it spends on subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def rows_of(tile: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A column of row numbers, 64-bit only if `rows` is, and which of them exist."""
    row = tile.to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows


@triton.jit
def cut(
    start: tl.tensor,
    width: tl.tensor,
    present: tl.tensor,
    needed: tl.tensor,
    at: tl.tensor,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    WITH_EDGES: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """The step that begins `at` elements into the interiors of rows at offsets `start`. Step 0 also has the edges.

    Returns parts (columns, offsets, inside, read): the pieces, then scalar ones. `inside` masks what lies in a row
    that is `present`, and `read` its first `needed` columns. Only if `CAUSAL` may those be neither all nor none; the
    vector in which they end is then a scalar part too.
    """
    # Each `// ALIGN * ALIGN` tells the compiler how wide an access may be.
    first = (start + (ALIGN - 1)) // ALIGN * ALIGN
    head = (first - start).to(tl.int32) if EDGES else 0
    interior = tl.where(present, width - head, 0) // ALIGN * ALIGN
    whole = tl.minimum(tl.maximum(needed - head, 0), interior) // ALIGN * ALIGN
    parts: tl.tuple = ()
    for i in tl.static_range(PIECES):
        lanes = at // ALIGN * ALIGN + i * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside, read = lanes < interior, lanes < whole
        if CAUSAL and ALIGN > 1:
            inside &= read | ~(lanes < whole + ALIGN)
        parts += ((head + lanes, first + lanes, inside, read),)
    # With one lane for each thread of a piece, a row's statistics need not move between threads.
    lane = tl.arange(0, BLOCK // ALIGN if BLOCK >= ALIGN * ALIGN else ALIGN)[None, :]
    if EDGES and WITH_EDGES:
        for side in tl.static_range(2):
            columns = lane if side == 0 else head + interior + lane
            inside = present & (at == 0) & (columns < (head if side == 0 else width))
            parts += ((columns, start + columns, inside, inside & (columns < needed)),)
    if CAUSAL and ALIGN > 1:
        columns = head + whole + lane
        inside = (at == 0) & (lane < ALIGN) & (whole < interior)
        parts += ((columns, start + columns, inside, inside & (columns < needed)),)
    return parts


@triton.jit
def reduce_parts(values: tl.tuple, BEGIN: tl.constexpr, END: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    merged = values[BEGIN]
    for i in tl.static_range(BEGIN + 1, END):
        merged = tl.maximum(merged, values[i]) if MAX else merged + values[i]
    return tl.max(merged, 1, keep_dims=True) if MAX else tl.sum(merged, 1, keep_dims=True)


@triton.jit
def row_max(values: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    """Over one tensor for each part."""
    result = reduce_parts(values, 0, PIECES, True)
    if len(values) > PIECES:
        result = tl.maximum(result, reduce_parts(values, PIECES, len(values), True))
    return result


@triton.jit
def row_sum(values: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    result = reduce_parts(values, 0, PIECES, False)
    if len(values) > PIECES:
        result += reduce_parts(values, PIECES, len(values), False)
    return result


@triton.jit
def exponentials(values: tl.tuple, top: tl.tensor, scalar_top: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """exp(x - top) for the pieces, and exp(x - scalar_top) for the other parts."""
    results: tl.tuple = ()
    for i in tl.static_range(len(values)):
        results += (exp(values[i] - (top if i < PIECES else scalar_top)),)
    return results


@triton.jit
def absorb(values: tl.tuple, top: tl.tensor, total: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """Extend each row's maximum `top`, and its sum of exp(x - top), by more values."""
    new_top = tl.maximum(top, row_max(values, PIECES))
    return new_top, total * exp(top - new_top) + row_sum(exponentials(values, new_top, new_top, PIECES), PIECES)
