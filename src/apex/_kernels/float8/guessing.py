"""Scaling by a tensor's current maximum, with one pass over it.

A kernel is launched twice. First it casts with the exponent that was right the last time, and notes its maximum. Then
each program finds the right exponent in the notes, and casts again only if it had used another. So the guess changes
the time, and never the result.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.float8.rounding import exponent_for, format_of, power_of_2, scale_for
from apex._kernels.float8.tiles import Tiling
from apex._kernels.launch.launcher import Launcher, multiprocessors

MOST_PROGRAMS = tl.constexpr(2048)


@triton.jit
def begin(
    guess: tl.tensor,
    notes: tl.tensor,
    scale: tl.tensor,
    is_second: tl.tensor,
    LARGEST: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """What to multiply the values by, and 1 if this program has to cast or else 0."""
    program, programs, every = tl.program_id(0), tl.num_programs(0), tl.arange(0, MOST_PROGRAMS)
    if is_second:
        size = tl.max(tl.load(notes + every, every < programs, other=0))
        exponent = exponent_for(size, LARGEST, STEP)
        tl.store(scale, scale_for(size, exponent), program == 0)
        tl.store(guess, exponent, program == 0)
        casts = (exponent != tl.load(notes + programs + program)).to(tl.int32)
    else:
        # One thread reads for all, since another stream may be writing.
        exponent = tl.sum(tl.load(guess + every, every < 1, other=0))
        tl.store(notes + programs + program, exponent)
        casts = tl.full((), 1, tl.int32)
    return power_of_2(exponent), casts


@triton.jit
def end(notes: tl.tensor, size: tl.tensor, is_second: tl.tensor) -> None:
    tl.store(notes + tl.program_id(0), size, is_second == 0)


UNSPECIALISED = ["slot", "is_second"]


def launch_twice(
    kernel: Launcher,
    arguments: Sequence[Any],
    tiles: int,
    tiling: Tiling,
    format: tuple[torch.dtype, int],
    guess: tuple[Tensor, int],
    scale: Tensor | None,
    **constants: Any,
) -> Tensor:
    """Returns the scale. The kernel takes its `arguments`, and then the guess, the notes, the scale and `is_second`."""
    guesses, device = guess[0], guess[0].device
    programs = min(tiles, tiling.programs * multiprocessors(device), MOST_PROGRAMS.value)
    notes = guesses.new_empty(2 * programs)
    scale = guesses.new_empty((), dtype=torch.float32) if scale is None else scale
    bound = kernel.bind(**constants, **format_of(format[0]), **tiling.constants(), STEP=format[1], STAGES=tiling.stages)
    for is_second in 0, 1:
        bound(device, (programs,), *arguments, *guess, notes, scale, is_second)
    return scale
