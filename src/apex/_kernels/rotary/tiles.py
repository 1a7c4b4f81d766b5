"""How a program holds the heads of a few tokens.

A *piece* is ROWS rows: HEADS heads of each of ROWS / HEADS tokens. Its features are a *pair* of blocks of BLOCK
columns, with one 128-bit vector of each for a thread. A *tile* is the pieces of q and of k that cover those tokens, or
every BANDS-th of them. Tables and gains are read in the shape of a piece, so they never pass between threads.
A *view* is a pointer, its strides by sample, position and head in units of ALIGN, and its stride by feature.
"""

import triton
import triton.language as tl


@triton.jit
def columns_of(WIDTH: tl.constexpr, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """For each block: its columns, which exist, and which turn. Halves share lanes, and the rest fills those left."""
    lane = tl.arange(0, BLOCK)[None, :]
    first, second = lane, lane + BLOCK
    if not INTERLEAVED and TURNED < 2 * BLOCK:
        first = lane + tl.where(lane < TURNED // 2, 0, TURNED // 2)
        second = lane + tl.where(lane < TURNED // 2, TURNED // 2, BLOCK)
        # Triton 3.9 does not work out that these come in aligned runs.
        RUN: tl.constexpr = TURNED // 2 & -(TURNED // 2)
        first = tl.max_contiguous(tl.multiple_of(first, (1, RUN)), (1, RUN))
        second = tl.max_contiguous(tl.multiple_of(second, (1, RUN)), (1, RUN))
    return (first.to(tl.int64), second.to(tl.int64)), (first < WIDTH, second < WIDTH), (first < TURNED, second < TURNED)


@triton.jit
def pieces_of(
    tile: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    COUNT: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    BANDS: tl.constexpr,
) -> tl.tuple:
    """For each piece of COUNT heads: its sample, positions and heads, all times ALIGN, and which rows exist.

    Samples come before positions, so a table that they share is found in the cache.
    """
    row = tl.arange(0, ROWS)[:, None]
    sample = (tile // BANDS % batch).to(tl.int64)
    position = (tile // BANDS // batch).to(tl.int64) * (ROWS // HEADS) + row // HEADS
    pieces: tl.tuple = ()
    for start in tl.static_range(0, COUNT, BANDS * HEADS):
        head = start + tile % BANDS * HEADS + row % HEADS
        present = position < length
        if start + BANDS * HEADS > COUNT:
            present &= head < COUNT
        pieces += ((sample * ALIGN, position * ALIGN, head.to(tl.int64) * ALIGN, present),)
    return pieces


@triton.jit
def _addresses(view: tl.tuple, piece: tl.tuple, columns: tl.tuple) -> tl.tuple:
    rows = view[0] + (piece[0] * view[1] + piece[1] * view[2] + piece[2] * view[3])
    return rows + columns[0][0] * view[4], rows + columns[0][1] * view[4]


@triton.jit
def _load(view: tl.tuple, piece: tl.tuple, columns: tl.tuple, masks: tl.tuple) -> tl.tuple:
    first, second = _addresses(view, piece, columns)
    return tl.load(first, piece[3] & masks[0], other=0.0), tl.load(second, piece[3] & masks[1], other=0.0)


@triton.jit
def load_pieces(view: tl.tuple, pieces: tl.tuple, columns: tl.tuple) -> tl.tuple:
    """In their own dtype. No load can be moved above a store, so a program starts with all of them."""
    pairs: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        pairs += (_load(view, pieces[i], columns, columns[1]),)
    return pairs


@triton.jit
def load_table(view: tl.tuple, piece: tl.tuple, length: tl.tensor, columns: tl.tuple, ALIGN: tl.constexpr) -> tl.tuple:
    """For the tokens of `piece`, even in rows where it has no head."""
    tokens = (piece[0], piece[1], piece[2], piece[1] < length.to(tl.int64) * ALIGN)
    return _load(view, tokens, columns, columns[2])


@triton.jit
def load_gain(weight: tl.tensor, columns: tl.tuple, ONE_PLUS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    gain: tl.tuple = ()
    for i in tl.static_range(2):
        at = columns[0][i] + tl.zeros((ROWS, 1), tl.int64)
        if weight is None:
            block = tl.full(at.shape, 1.0, tl.float32)
        else:
            block = tl.load(weight + at, columns[1][i], other=0.0).to(tl.float32)
            if ONE_PLUS:
                block += 1.0
        gain += (block,)
    return gain


@triton.jit
def store_piece(view: tl.tuple, piece: tl.tuple, columns: tl.tuple, pair: tl.tuple) -> None:
    first, second = _addresses(view, piece, columns)
    tl.store(first, pair[0], piece[3] & columns[1][0])
    tl.store(second, pair[1], piece[3] & columns[1][1])


@triton.jit
def as_float(pair: tl.tuple) -> tl.tuple:
    return pair[0].to(tl.float32), pair[1].to(tl.float32)


@triton.jit
def times(pair: tl.tuple, other: tl.tuple) -> tl.tuple:
    return pair[0] * other[0], pair[1] * other[1]


@triton.jit
def mean_product(pair: tl.tuple, other: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(pair[0] * other[0] + pair[1] * other[1], 1, keep_dims=True) * (1.0 / WIDTH)


@triton.jit
def _rotate_neighbours(block: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(block, (block.shape[0], block.shape[1] // 2, 2)))
    return tl.reshape(tl.join(-odd, even), block.shape)


@triton.jit
def turn(
    x: tl.tuple,
    tables: tl.tuple,
    columns: tl.tuple,
    INTERLEAVED: tl.constexpr,
    PARTIAL: tl.constexpr,
    ADJOINT: tl.constexpr,
) -> tl.tuple:
    """x·cos + rotate(x)·sin, or its adjoint x·cos − rotate(x·sin)."""
    straight, sin = times(x, as_float(tables[0])), as_float(tables[1])
    first, second = times(x, sin) if ADJOINT else x
    if INTERLEAVED:
        first, second = _rotate_neighbours(first), _rotate_neighbours(second)
    else:
        first, second = -second, first
    if ADJOINT:
        first, second = straight[0] - first, straight[1] - second
    else:
        first, second = straight[0] + first * sin[0], straight[1] + second * sin[1]
    if PARTIAL:
        first, second = tl.where(columns[2][0], first, x[0]), tl.where(columns[2][1], second, x[1])
    return first, second
