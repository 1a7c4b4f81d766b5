"""Batches of products that are known to be symmetric. Only the tiles on and below the diagonal are computed."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors, shared_memory
from apex._kernels.multi_tensor.formats import nearest

_IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@Launcher
@triton.jit(do_not_specialize=["tiles"])
def _symmetric_product(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    size: tl.tensor,
    depth: tl.tensor,
    row_stride: tl.tensor,
    depth_stride: tl.tensor,
    tiles: tl.tensor,
    of_product: tl.tensor,
    of_left: tl.tensor,
    of_identity: tl.tensor,
    POLYNOMIAL: tl.constexpr,
    POWER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    matrix, column_tile, row_tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles, 0
    while column_tile > row_tile * ROWS // COLUMNS:
        column_tile -= row_tile * ROWS // COLUMNS + 1
        row_tile += 1
    rows, columns = row_tile * ROWS + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    steps = tl.arange(0, DEPTH)
    left, right, out = left + matrix * size * depth, right + matrix * size * depth, out + matrix * size * size
    lefts = left + rows[:, None].to(tl.int64) * row_stride + steps[None, :] * depth_stride
    rights = right + columns[None, :].to(tl.int64) * row_stride + steps[:, None] * depth_stride
    await_previous(EARLY)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        if EVEN:
            a, b = tl.load(lefts), tl.load(rights)
        else:
            a = tl.load(lefts, (rows[:, None] < size) & (steps[None, :] < depth - start), 0.0)
            b = tl.load(rights, (columns[None, :] < size) & (steps[:, None] < depth - start), 0.0)
        if _IS_INTERPRETED:
            a, b = a.to(tl.float32), b.to(tl.float32)
        total = tl.dot(a, b, total)
        lefts += DEPTH * depth_stride
        rights += DEPTH * depth_stride
    offsets = rows[:, None].to(tl.int64) * size + columns[None, :]
    is_own = (rows[:, None] < size) & (columns[None, :] < tl.minimum(size, (row_tile + 1) * ROWS))
    if POLYNOMIAL:
        total = total * of_product + tl.load(left + offsets, is_own, 0.0).to(tl.float32) * of_left
        total += tl.where(rows[:, None] == columns[None, :], of_identity, 0.0)
    for _ in tl.static_range(POWER):
        total *= 1 / tl.load(norms + matrix)
    result = nearest(total, out.dtype.element_ty)
    tl.store(out + offsets, result, is_own)
    is_mirrored = (rows[:, None] < size) & (columns[None, :] < row_tile * ROWS)
    tl.store(out + columns[None, :].to(tl.int64) * size + rows[:, None], result, is_mirrored)


def symmetric_product(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    polynomial: tuple[float, float, float] | None = None,
    norms: Tensor | None = None,
    power: int = 0,
) -> None:
    """out ← left·rightᵀ / norms^power. With a `polynomial` (a, b, c), the numerator is a·I + b·left + c·left·rightᵀ.

    `left` and `right` are batches of 16-bit matrices, both contiguous or both transposed. `out` is contiguous.
    """
    count, size, depth = left.shape
    tiles, constants = _tiling(count, size, depth, left.device)
    _symmetric_product(
        left.device,
        (count * tiles,),
        *(left, right, out, norms if power else None, size, depth, *left.stride()[1:], tiles),
        *reversed(polynomial or (0.0, 0.0, 1.0)),
        POLYNOMIAL=polynomial is not None,
        POWER=power,
        **constants,
    )


def _tile_count(size: int, rows: int, columns: int) -> int:
    return sum(row * rows // columns + 1 for row in range(cdiv(size, rows)))


@functools.lru_cache(256)
def _tiling(count: int, size: int, depth: int, device: torch.device) -> tuple[int, dict[str, Any]]:
    """How many tiles a matrix has, and the kernel's constants."""

    def suits(rows: int, columns: int, waves: int) -> bool:
        fits = 3 * 64 * 2 * (rows + columns) <= shared_memory(device)
        return fits and count * _tile_count(size, rows, columns) >= waves * multiprocessors(device)

    # Only one program of the largest tile fits a multiprocessor, so a last wave that is partly empty costs much.
    rows, columns, warps = (128, 256, 8) if suits(128, 256, 4) else (128, 128, 4) if suits(128, 128, 1) else (64, 64, 4)
    constants = {"ROWS": rows, "COLUMNS": columns, "DEPTH": 64, "EVEN": size % columns == depth % 64 == 0}
    return _tile_count(size, rows, columns), {**constants, "num_warps": warps, "num_stages": 3}
