"""The transducer's joint: h[b, t, u] = f[b, t] + g[b, u], with ReLU and dropout, on contiguous tensors."""

import math

import torch
import triton
import triton.language as tl

from apex._kernels.launch.launcher import Launcher, cdiv, next_power_of_2
from apex._kernels.row_softmax.tiles import rows_of
from apex._kernels.transducer.cells import SIZES, Lengths, locate, utterance


@Launcher
@triton.jit(do_not_specialize=[*SIZES, "width"])
def _joint_forward(
    f: tl.tensor,
    g: tl.tensor,
    h: tl.tensor,
    mask: tl.tensor,
    gain: tl.tensor,
    width: tl.tensor,
    f_len: tl.tensor,
    g_len: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    RELU: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Given a `gain`, `mask` holds dropout's survivors. ReLU leaves in it what passed both."""
    width = width // ALIGN * ALIGN  # tells the compiler how wide an access may be
    row, present = rows_of(tl.program_id(0), rows, ROWS)
    b, t, u, valid, _, _, sound = locate(row, f_len, g_len, ends, (rows, batch, frames, steps), 0)
    filler = tl.where(sound, -1.0, float("nan"))
    for first in tl.range(0, width, BLOCK, loop_unroll_factor=2):
        columns = first + tl.arange(0, BLOCK)[None, :]
        at, inside, read = row.to(tl.int64) * width + columns, present & (columns < width), valid & (columns < width)
        value = tl.load(f + (b * frames + t) * width + columns, read, other=0.0).to(tl.float32)
        value += tl.load(g + (b * steps + u) * width + columns, read, other=0.0).to(tl.float32)
        passed = read
        if gain is not None:
            passed = tl.load(mask + at, read, other=0) != 0
        if RELU:
            passed &= ~(value <= 0.0)  # NaN passes
            tl.store(mask + at, passed.to(tl.uint8), inside)
        if gain is not None:
            value *= gain
        tl.store(h + at, tl.where(valid, tl.where(passed, value, 0.0), filler), inside)


@Launcher
@triton.jit(do_not_specialize=[*SIZES, "width"])
def _joint_backward(
    dh: tl.tensor,
    df: tl.tensor,
    dg: tl.tensor,
    mask: tl.tensor,
    gain: tl.tensor,
    width: tl.tensor,
    f_len: tl.tensor,
    g_len: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program sums one block of one row of dg or df. Those that read the same cells run together, and share L2."""
    width = width // ALIGN * ALIGN
    line, band = tl.program_id(0) % (frames + steps), tl.program_id(0) // (frames + steps)
    b = (band // tl.cdiv(width, BLOCK)).to(tl.int64)
    columns = band % tl.cdiv(width, BLOCK) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first, pitch, own_frames, own_steps, _ = utterance(b, f_len, g_len, ends, (rows, batch, frames, steps), 0)
    is_g, t = line < steps, line - steps
    first += tl.where(is_g, line, t.to(tl.int64) * pitch)
    stride = tl.where(is_g, pitch, 1)
    count = tl.where(is_g, tl.where(line < own_steps, own_frames, 0), tl.where(t < own_frames, own_steps, 0))
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for begin in range(0, count, ROWS):
        term = begin + tl.arange(0, ROWS)[:, None]
        at, read = (first + term.to(tl.int64) * stride) * width + columns, (term < count) & (columns < width)
        value = tl.load(dh + at, read, other=0.0).to(tl.float32)
        if mask is not None:
            value = tl.where(tl.load(mask + at, read, other=0) != 0, value, 0.0)
        total += value
    result = tl.sum(total, 0, keep_dims=True)
    if gain is not None:
        result *= gain
    tl.store(dg + (b * steps + line) * width + columns, result, is_g & (columns < width))
    tl.store(df + (b * frames + t) * width + columns, result, ~is_g & (columns < width))


def joint_settings(width: int, element_bytes: int, backward: bool) -> dict[str, int]:
    """Backward sums down a column, so its blocks are narrow: that gives it more programs."""
    align = math.gcd(width, 16 // element_bytes)
    block = min(next_power_of_2(width), 64 if backward else max(32 * align, 128))
    tile = (4096 if backward else 2048) // element_bytes
    return {"ALIGN": align, "ROWS": min(tile // block, 128), "BLOCK": block, "num_warps": 4}


def forward(
    f: torch.Tensor,
    g: torch.Tensor,
    lengths: Lengths,
    h: torch.Tensor,
    mask: torch.Tensor | None,
    relu: bool,
    gain: float | None,
) -> None:
    """Fills `h`."""
    batch, frames, width = f.shape
    rows, settings = h.numel() // width, joint_settings(width, h.element_size(), False)
    layout, grid = (*lengths, rows, batch, frames, g.shape[1]), (cdiv(rows, settings["ROWS"]),)
    _joint_forward(f.device, grid, f, g, h, mask, gain, width, *layout, RELU=relu, **settings)


def backward(
    dh: torch.Tensor,
    lengths: Lengths,
    df: torch.Tensor,
    dg: torch.Tensor,
    mask: torch.Tensor | None,
    gain: float | None,
) -> None:
    """Fills `df` and `dg`."""
    (batch, frames, width), steps = df.shape, dg.shape[1]
    settings = joint_settings(width, dh.element_size(), True)
    layout = (*lengths, dh.numel() // width, batch, frames, steps)
    grid = (batch * cdiv(width, settings["BLOCK"]) * (frames + steps),)
    _joint_backward(dh.device, grid, dh, df, dg, mask, gain, width, *layout, **settings)
