"""Adds up the shares that a grid of programs left of a parameter's gradient, in a fixed order."""

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv


@Launcher
@triton.jit(do_not_specialize=["programs"])
def _column_sums(
    shares: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    programs: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    plane = tl.program_id(1)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, programs, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at = (plane * programs + row).to(tl.int64) * width + columns[None, :]
        total += tl.load(shares + at, (row < programs) & (columns[None, :] < width), other=0.0)
    if first is not None:
        tl.store(first + columns, tl.sum(total, 0), (columns < width) & (plane == 0))
    if second is not None:
        tl.store(second + columns, tl.sum(total, 0), (columns < width) & (plane == 1))
    if third is not None:
        tl.store(third + columns, tl.sum(total, 0), (columns < width) & (plane == 2))


def column_sums(
    shares: torch.Tensor,
    first: torch.Tensor | None,
    second: torch.Tensor | None = None,
    third: torch.Tensor | None = None,
) -> None:
    """`shares` is (1 to 3, programs, width). Its planes are summed into `first`, `second` and `third`."""
    planes, programs, width = shares.shape
    block = 8 if width <= 256 else 16 if width <= 2048 else 32 if width <= 16384 else 256
    grid = (cdiv(width, block), planes)
    _column_sums(shares.device, grid, shares, first, second, third, programs, width, ROWS=4096 // block, BLOCK=block)
