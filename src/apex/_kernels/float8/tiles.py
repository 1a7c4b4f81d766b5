"""How a cast writes its tiles. `plain` is the result, and `turned` its transpose, with rows padded by zeros to 16."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.column_sums import column_sums
from apex._kernels.launch.launcher import cdiv, own_warps


@triton.jit
def tile_at(tile: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Its band of rows, its rows and its columns."""
    band, block = tile // tl.cdiv(columns, BLOCK), tile % tl.cdiv(columns, BLOCK)
    band, block = tl.cast(band, tl.int64), tl.cast(block, tl.int64)
    return band, band * ROWS + tl.arange(0, ROWS), block * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _inside(tile: tl.tuple, shape: tl.tuple) -> tl.tensor:
    return (tile[1][:, None] < shape[0]) & (tile[2][None, :] < shape[1])


@triton.jit
def load_tile(matrix: tl.tensor, pitch: tl.tensor, tile: tl.tuple, shape: tl.tuple) -> tl.tensor:
    return tl.load(matrix + tile[1][:, None] * pitch + tile[2][None, :], _inside(tile, shape), other=0.0)


@triton.jit
def bytes_at(matrix: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return matrix.to(tl.pointer_type(tl.uint8)) + offset


@triton.jit
def store_plain(plain: tl.tensor, pitch: tl.tensor, tile: tl.tuple, shape: tl.tuple, codes: tl.tensor) -> None:
    tl.store(plain + tile[1][:, None] * pitch + tile[2][None, :], codes, _inside(tile, shape))


@triton.jit
def store_turned(turned: tl.tensor, pitch: tl.tensor, tile: tl.tuple, shape: tl.tuple, codes: tl.tensor) -> None:
    store_plain(turned, pitch, (0, tile[2], tile[1]), (shape[1], padded(shape[0])), tl.trans(codes))


@triton.jit
def store_share(shares: tl.tensor, pitch: tl.tensor, tile: tl.tuple, shape: tl.tuple, values: tl.tensor) -> None:
    tl.store(shares + tile[0] * pitch + tile[2], tl.sum(values, 0), tile[2] < shape[1])


@triton.jit
def padded(size: tl.tensor) -> tl.tensor:
    """It also tells the compiler how wide an access may be."""
    return (size + 15) // 16 * 16


class Tiling(NamedTuple):
    rows: int
    block: int
    warps: int
    programs: int  # for each multiprocessor
    stages: int

    def tiles(self, rows: int, columns: int) -> int:
        return cdiv(rows, self.rows) * cdiv(columns, self.block)

    def constants(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "BLOCK": self.block, "num_warps": own_warps(self.warps, padded)}


def empty_results(
    like: Tensor, shape: tuple[int, int], dtype: torch.dtype, wanted: tuple[bool, ...], tiling: Tiling
) -> list[Any]:
    """Those that are `wanted` of `plain`, `turned`, and each band's share of the column sums."""
    rows, columns = shape
    shapes = shape, (columns, cdiv(rows, 16) * 16), (1, cdiv(rows, tiling.rows), columns)
    dtypes = dtype, dtype, torch.float32
    return [like.new_empty(s, dtype=d) if wants else None for s, d, wants in zip(shapes, dtypes, wanted)]


def summed(shares: Tensor | None) -> Tensor | None:
    if shares is None:
        return None
    column_sums(shares, sums := shares.new_empty(shares.shape[2]))
    return sums
