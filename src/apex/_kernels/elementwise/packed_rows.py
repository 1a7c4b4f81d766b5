"""The bookkeeping around attention over packed sequences, done without telling the host where they end."""

import torch
import triton
import triton.language as tl

from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors, next_power_of_2


@Launcher
@triton.jit(do_not_specialize=["batch", "total", "longest"])
def _vet_offsets(
    given: tl.tensor,
    offsets: tl.tensor,
    filler: tl.tensor,
    batch: tl.tensor,
    total: tl.tensor,
    longest: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    faults = ((tl.load(given) != 0) | (tl.load(given + batch) > total)).to(tl.int32)
    for first in range(0, batch, BLOCK):
        at = first + tl.arange(0, BLOCK)
        start, end = tl.load(given + at, at < batch, other=0), tl.load(given + at + 1, at < batch, other=0)
        faults += tl.sum(((end < start) | (end - start > longest)).to(tl.int32))
    for first in range(0, batch + 1, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(offsets + at, tl.where(faults == 0, tl.load(given + at, at <= batch), 0), at <= batch)
    tl.store(filler, tl.where(faults == 0, 0.0, float("nan")))


@Launcher
@triton.jit(do_not_specialize=["batch", "total"])
def _fill_surplus(
    out: tl.tensor,
    offsets: tl.tensor,
    filler: tl.tensor,
    batch: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    used = tl.load(offsets + batch)
    values = tl.zeros((BLOCK,), tl.float32) + tl.load(filler)
    size = tl.cast(total - used, tl.int64) * width
    out += used.to(tl.int64) * width
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, values, at < size)


@Launcher
@triton.jit(do_not_specialize=["batch", "total"])
def _pack_gradients(
    parts: tl.tuple,
    packed: tl.tensor,
    offsets: tl.tensor,
    batch: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    width = width // 8 * 8  # it is a multiple already; this tells the compiler
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    used = (row < tl.load(offsets + batch)) & (columns < width)
    values: tl.tuple = ()
    for i in tl.static_range(3):
        values += (tl.load(parts[i] + row * width + columns, used, other=0.0),)
    for i in tl.static_range(3):
        tl.store(packed + (3 * row + i) * width + columns, values[i], (row < total) & (columns < width))


def vet_offsets(given: torch.Tensor, total: int, longest: int) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 offsets that are safe to follow, and the value for rows past them: 0, or NaN if `given` is not valid."""
    device, batch = given.device, given.shape[0] - 1
    offsets = torch.empty(batch + 1, dtype=torch.int32, device=device)
    filler = torch.empty((), dtype=torch.float32, device=device)
    _vet_offsets(device, (1,), given.contiguous(), offsets, filler, batch, total, longest, BLOCK=512)
    return offsets, filler


def fill_surplus(out: torch.Tensor, offsets: torch.Tensor, filler: torch.Tensor) -> None:
    """Write `filler` to the rows of the contiguous `out` that lie past the last offset."""
    total, heads, head_dim = out.shape
    grid = (min(total, 2 * multiprocessors(out.device)),)
    _fill_surplus(out.device, grid, out, offsets, filler, offsets.shape[0] - 1, total, heads * head_dim, BLOCK=2048)


def pack_tiling(width: int) -> tuple[int, int]:
    """The rows and columns that a program copies."""
    block = min(256, next_power_of_2(width))
    return 2048 // block, block


def pack_gradients(parts: tuple[torch.Tensor, ...], offsets: torch.Tensor) -> torch.Tensor:
    """Three (total, heads, d) tensors as one of (total, 3, heads, d), with zeros past the last offset. 8 divides d."""
    total, heads, head_dim = parts[0].shape
    packed, width = parts[0].new_empty((total, 3, heads, head_dim)), heads * head_dim
    rows, block = pack_tiling(width)
    _pack_gradients(
        packed.device,
        (cdiv(total, rows), cdiv(width, block)),
        *(tuple([part.contiguous() for part in parts]), packed, offsets, offsets.shape[0] - 1, total, width),
        ROWS=rows,
        BLOCK=block,
    )
    return packed
