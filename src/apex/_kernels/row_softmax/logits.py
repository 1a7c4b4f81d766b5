"""What losses over a matrix of logits share: each row's normaliser, and a gradient of softmax minus targets.

Rows begin at offsets `start`. A `column_stride` of None says that a part's offsets address the logits as they are.
"""

import torch
import triton
import triton.language as tl

from apex._kernels.row_softmax.tiles import LOG2_E, LOWEST, Tiling, absorb, cut, exp, row_sum, tile_rows


def logits_tiling(logits: torch.Tensor, writes: bool) -> Tiling:
    width, (row_stride, column_stride), element_bytes = logits.shape[1], logits.stride(), logits.element_size()
    if column_stride == 1:
        return tile_rows(width, row_stride, element_bytes, 8192 // element_bytes, 32 if writes else 0)
    if row_stride < column_stride:  # transposed: neighbours in memory are in different rows
        return Tiling(align=1, edges=False, rows=32, block=32, pieces=2, warps=4)
    return Tiling(align=1, edges=False, rows=4, block=128, pieces=4, warps=4)


def strides_for_reading(logits: torch.Tensor) -> tuple[int, int | None]:
    row_stride, column_stride = logits.stride()
    return row_stride, None if column_stride == 1 else column_stride


def strides_for_gradient(logits: torch.Tensor) -> tuple[int, int | None]:
    """Here the parts are cut to fit the gradient, which is contiguous."""
    return (logits.shape[1], None) if logits.is_contiguous() else (logits.stride(0), logits.stride(1))


@triton.jit
def pick(x: tl.tensor, start: tl.tensor, column_stride: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """One logit of each row, or 0 outside `mask`."""
    offset = column if column_stride is None else tl.cast(column, tl.int64) * column_stride
    return tl.load(x + start + offset, mask, other=0.0).to(tl.float32)


@triton.jit
def _load(x: tl.tensor, start: tl.tensor, column_stride: tl.tensor, parts: tl.tuple) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        columns, offsets, _, read = parts[i]
        if column_stride is not None:
            offsets = start + columns.to(tl.int64) * column_stride
        values += (tl.load(x + offsets, read, other=float("-inf")).to(tl.float32),)
    return values


@triton.jit
def _share_of_mean(
    values: tl.tuple, parts: tl.tuple, origin: tl.tensor, width: tl.tensor, PIECES: tl.constexpr
) -> tl.tensor:
    shares: tl.tuple = ()
    for i in tl.static_range(len(parts)):  # dividing first keeps the sum finite
        shares += (tl.where(parts[i][3], values[i] - origin, 0.0) * (1.0 / width),)
    return row_sum(shares, PIECES)


@triton.jit
def normalise(
    x: tl.tensor,
    start: tl.tensor,
    column_stride: tl.tensor,
    width: tl.tensor,
    active: tl.tensor,
    origin: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """Over the steps from `begin` to `end`: max(x), Σ exp(x - max) and, given an origin, Σ (x - origin) / width."""
    top = tl.full(start.shape, LOWEST, tl.float32)
    total = tl.zeros(start.shape, tl.float32)
    mean = tl.zeros(start.shape, tl.float32)
    if EDGES:  # loaded first, to hide the wait
        edges = cut(start, width, active, width, begin, ALIGN, EDGES, BLOCK, 0, True, False)
        edge_values = _load(x, start, column_stride, edges)
    for at in range(begin, end, BLOCK * PIECES):
        pieces = cut(start, width, active, width, at, ALIGN, EDGES, BLOCK, PIECES, False, False)
        values = _load(x, start, column_stride, pieces)
        top, total = absorb(values, top, total, PIECES)
        if origin is not None:
            mean += _share_of_mean(values, pieces, origin, width, PIECES)
    if EDGES:  # under a maximum of their own, or the compiler would move values between threads
        edge_top, edge_total = absorb(edge_values, tl.full(start.shape, LOWEST, tl.float32), 0.0, 2)
        both = tl.maximum(top, edge_top)
        top, total = both, total * exp(top - both) + edge_total * exp(edge_top - both)
        if origin is not None:
            mean += _share_of_mean(edge_values, edges, origin, width, 2)
    return top, total, mean


@triton.jit
def store_gradient(
    x: tl.tensor,
    dx: tl.tensor,
    row: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    width: tl.tensor,
    present: tl.tensor,
    active: tl.tensor,
    step: tl.tensor,
    top: tl.tensor,
    log_total: tl.tensor,
    weight: tl.tensor,
    uniform: tl.tensor,
    targets: tl.tuple,
    ALIGN: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """One step of dx = weight · exp(x - top - log_total) - uniform, less each target's amount in its column.

    `targets` holds pairs (column, amount). Rows that are not `active` are not read, and count as all -inf.
    """
    row = row.to(tl.int64)
    needed, at = tl.where(active, width, 0), step.to(width.dtype) * (BLOCK * PIECES)
    parts = cut(row * width, width, present, needed, at, ALIGN, EDGES, BLOCK, PIECES, True, False)
    start = row * row_stride
    if not EDGES:
        start = start // ALIGN * ALIGN
    values = _load(x, start, column_stride, parts)
    for i in tl.static_range(len(parts)):
        columns, offsets, inside, _ = parts[i]
        result = weight * tl.exp2((values[i] - top) * LOG2_E - log_total * LOG2_E) - uniform
        for k in tl.static_range(len(targets)):
            result = tl.where(columns == targets[k][0], result - targets[k][1], result)
        tl.store(dx + offsets, result, inside)
