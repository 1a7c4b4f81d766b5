"""Where the transducer's cells (b, t, u) lie, padded or packed. Lengths and offsets are checked as they are read.

The kernels take `sizes` = (rows, batch, frames, steps), and `ends`, the packed layout's offsets, which may be None.
`extra` is added to `u_len`, which for the loss counts labels and not steps.
"""

import torch
import triton
import triton.language as tl

Lengths = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # f_len, u_len, ends

SIZES = ["rows", "batch", "frames", "steps"]


@triton.jit
def utterance(
    b: tl.tensor, f_len: tl.tensor, u_len: tl.tensor, ends: tl.tensor, sizes: tl.tuple, extra: tl.constexpr
) -> tl.tuple:
    """Its first row, the rows from one frame to the next, its frames, its steps, and whether all of that is sound.

    An utterance that does not fit the tensors has no frames and no steps.
    """
    rows, _, frames, steps = sizes
    own_frames = tl.load(f_len + b).to(tl.int64)
    own_steps = tl.load(u_len + b).to(tl.int64) + extra
    sound = (own_frames >= 0) & (own_frames <= frames) & (own_steps >= 0) & (own_steps <= steps)
    if ends is None:
        first = b.to(tl.int64) * frames * steps
    else:
        first = tl.load(ends + b - 1, b > 0, other=0).to(tl.int64)
        end = tl.load(ends + b).to(tl.int64)
        sound &= (first >= 0) & (first <= end) & (end <= rows) & (end - first == own_frames * own_steps)
    own_frames = tl.where(sound, own_frames, 0).to(tl.int32)
    own_steps = tl.where(sound, own_steps, 0).to(tl.int32)
    return first, steps if ends is None else own_steps, own_frames, own_steps, sound


@triton.jit
def locate(
    row: tl.tensor, f_len: tl.tensor, u_len: tl.tensor, ends: tl.tensor, sizes: tl.tuple, extra: tl.constexpr
) -> tl.tuple:
    """The cell b, t, u that each row holds, whether it is valid, and the last three results of `utterance`."""
    rows, batch, frames, steps = sizes
    if ends is None:
        b = tl.minimum(row // (frames.to(row.dtype) * steps), batch - 1)
    else:  # by bisection
        b = tl.zeros(row.shape, tl.int32)
        left = batch
        while left > 1:
            half = left // 2
            b = tl.where(tl.load(ends + b + half - 1) <= row, b + half, b)
            left -= half
    first, pitch, own_frames, own_steps, sound = utterance(b, f_len, u_len, ends, sizes, extra)
    inside = sound & (row < rows) & (row >= first)
    within = tl.where(inside, row - first, 0).to(row.dtype)
    t = within // tl.maximum(pitch, 1)
    u = within - t * pitch
    return b.to(tl.int64), t, u, inside & (t < own_frames) & (u < own_steps), own_frames, own_steps, sound
