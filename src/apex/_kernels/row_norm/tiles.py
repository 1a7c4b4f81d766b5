"""How the row-norm kernels cut rows into parts, so that wide rows of any width get wide accesses.

Rows of an odd width start off alignment, by an amount that repeats every PERIOD rows. Such a row is a `head` of scalar
elements, an interior of aligned vectors, and a scalar tail. The weight and the bias are then read from eight copies,
one shifted by each `head`. With a PERIOD of 1 a row is all interior, and a tile may have several.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv

USUAL = tl.constexpr("")  # eviction from the cache. Triton 3.6 takes no bare string as a default


@triton.jit
def measure_row(phase: tl.tensor, width: tl.tensor, ALIGN: tl.constexpr, PERIOD: tl.constexpr) -> tl.tuple:
    """The length of the head and of the interior. Each `// ALIGN * ALIGN` tells the compiler how wide accesses are."""
    head = 0 if PERIOD == 1 else (8 - phase * (width % 8) % 8) % 8
    return head, (width - head) // ALIGN * ALIGN


@triton.jit
def rows_of(tile: tl.tensor, ROWS: tl.constexpr, PERIOD: tl.constexpr) -> tl.tensor:
    """A column of row numbers. With edges it is a scalar, or Triton would lay them out like the pieces."""
    return tl.cast(tile, tl.int64) * ROWS + (tl.arange(0, ROWS)[:, None] if PERIOD == 1 else 0)


@triton.jit
def interior_start(row: tl.tensor, width: tl.tensor, head: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return (row * width + head) // ALIGN * ALIGN


@triton.jit
def stretch_of(interior: tl.tensor, ALIGN: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Where in the interior the stretch of this program, along the grid's second axis, begins; and its length."""
    blocks = (interior - 1) // BLOCK + 1
    share = tl.cdiv(blocks, tl.num_programs(1))
    first = tl.minimum(tl.program_id(1) * share, blocks).to(tl.int64) * BLOCK
    length = tl.maximum(tl.minimum(interior - first, share.to(tl.int64) * BLOCK), 0)
    return tl.minimum(first, interior).to(interior.dtype) // ALIGN * ALIGN, length.to(interior.dtype) // ALIGN * ALIGN


@triton.jit
def lanes_of(ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """Given one short row of gains, Triton would move the whole tile between threads to suit it."""
    lanes = tl.arange(0, BLOCK)[None, :]
    if ALIGN > 1 and BLOCK < 1024:
        lanes += tl.zeros((ROWS, 1), tl.int32)
    return lanes


@triton.jit
def piece(lanes: tl.tensor, width: tl.tensor, head: tl.tensor, interior: tl.tensor) -> tl.tuple:
    """A part is (offsets from the start of the interior, offsets into the weight, which of them exist)."""
    return lanes, head * ((width + 7) // 8 * 8) + lanes, lanes < interior


@triton.jit
def edges(lanes: tl.tensor, width: tl.tensor, head: tl.tensor, interior: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """The head, in lanes 0 to 7, and the tail, as one part."""
    columns = tl.where(lanes < 8, lanes, head + interior + lanes - 8)
    return columns - head, columns, columns < tl.where(wanted, tl.where(lanes < 8, head, width), 0)


@triton.jit
def cut(
    first: tl.tensor,
    width: tl.tensor,
    head: tl.tensor,
    interior: tl.tensor,
    ALIGN: tl.constexpr,
    PERIOD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """The pieces from interior element `first` on; then, if there are any, the edges, which belong to element 0."""
    parts: tl.tuple = ()
    for i in tl.static_range(PIECES):
        parts += (piece(first + i * BLOCK + lanes_of(ROWS, BLOCK, ALIGN), width, head, interior),)
    if PERIOD > 1:
        parts += (edges(tl.arange(0, 16)[None, :], width, head, interior, first == 0),)
    return parts


@triton.jit
def row_sum(values: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    """Over one tensor for each part."""
    total = values[0]
    for i in tl.static_range(1, PIECES):
        total += values[i]
    return tl.sum(total) + tl.sum(values[PIECES]) if len(values) > PIECES else tl.sum(total, 1, keep_dims=True)


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor, EVICTION: tl.constexpr = USUAL) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def load_gain(weight: tl.tensor, part: tl.tuple, ONE_PLUS: tl.constexpr) -> tl.tensor:
    if weight is None:
        gain = tl.full(part[0].shape, 1.0, tl.float32)
    else:
        gain = load_float(weight + part[1], part[2])
        if ONE_PLUS:
            gain += 1.0
    return gain


@triton.jit
def store_share(share: tl.tensor, sums: tl.tuple, interior: tl.tensor) -> None:
    """Adds up the rows of a tile of running sums, which has no edges."""
    for i in tl.static_range(len(sums)):
        columns = i * sums[i].shape[1] + tl.arange(0, sums[i].shape[1])[None, :]
        tl.store(share + columns, tl.sum(sums[i], 0, keep_dims=True), columns < interior)


@Launcher
@triton.jit(do_not_specialize=["width"])
def _row_norm_shift(
    weight: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    head, lanes = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    target, mask = head * ((width + 7) // 8 * 8) + lanes, head + lanes < width
    if weight is not None:
        tl.store(weights + target, tl.load(weight + head + lanes, mask), mask)
    if bias is not None:
        tl.store(biases + target, tl.load(bias + head + lanes, mask), mask)


def contiguous(*tensors: torch.Tensor | None) -> list[Any]:
    """Asks first, so that a replay has nothing to repeat for those that are."""
    return [tensor if tensor is None or tensor.is_contiguous() else tensor.contiguous() for tensor in tensors]


def element_bytes(*tensors: torch.Tensor | None) -> int:
    return sum(tensor.element_size() for tensor in tensors if tensor is not None)


def shifted(
    weight: torch.Tensor | None, bias: torch.Tensor | None, width: int, period: int
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """What the kernels read in the place of the weight and the bias."""
    first = bias if weight is None else weight
    if period == 1 or first is None:
        return weight, bias
    weights, biases = [None if given is None else given.new_empty(8 * cdiv(width, 8) * 8) for given in (weight, bias)]
    _row_norm_shift(first.device, (cdiv(width, 512), 8), weight, bias, weights, biases, width, BLOCK=512)
    return weights, biases
