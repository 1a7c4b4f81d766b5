"""Ways to keep float32 values in bfloat16, which the engine applies around any rule.

With remainders, a bfloat16 and an int16 are the two halves of a float32. The int16 is signed, so the bfloat16 is the
nearest one, with ties rounded away from zero. Dithering rounds up with the probability that makes it unbiased.

Every tensor that these functions make comes from `space`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor.rule import Scalar
from apex._ops.multi_tensor.workspace import Workspace

BYTES_PER_ELEMENT = 20  # the most that reading or writing one tensor takes from the workspace
_ALLOCATING = Workspace()


class Dither(NamedTuple):
    """Which lists of bfloat16 or of codes are rounded at random. The noise is a hash: there is no generator to save.

    It depends on `step`, and on an element's number: its tensor's entry in `starts` (int32) plus its place in memory.
    """

    columns: tuple[int, ...]
    starts: Tensor
    step: Scalar


def join(high: Tensor, low: Tensor, space: Workspace = _ALLOCATING) -> Tensor:
    bits = space.like(high, torch.float32).copy_(high).view(torch.int32)
    # Someone may have set a weight to zero, from which a negative remainder would borrow the bits of a NaN.
    least = torch.bitwise_and(bits, 0x7FFFFFFF, out=space.like(high, torch.int32)).neg_()
    return bits.add_(space.like(high, torch.int32).copy_(low).clamp_(min=least)).view(torch.float32)


def high_half(value: Tensor, addend: Tensor | int = 0x8000, space: Workspace = _ALLOCATING) -> Tensor:
    # The usual NaN stays one, whatever is added to its low half.
    bits = space.like(value, torch.float32).copy_(value).nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int32)
    return space.like(value, torch.int16).copy_(bits.add_(addend).bitwise_right_shift_(16)).view(torch.bfloat16)


def low_half(value: Tensor, space: Workspace = _ALLOCATING) -> Tensor:
    single = value if value.dtype == torch.float32 else space.like(value, torch.float32).copy_(value)
    return space.like(value, torch.int16).copy_(single.view(torch.int32))


def noise_like(tensor: Tensor, start: Tensor, step: Scalar, space: Workspace) -> Tensor:
    """32 random bits for each element of a dense tensor."""
    count, spare = space.like(start, torch.float32), space.like(start, torch.int32)
    count.fill_(step.reshape(()) if isinstance(step, Tensor) else step)
    first = _mix(space.like(start, torch.int32).copy_(count), spare).add_(start)
    noise = space.like(tensor, torch.int32)
    torch.arange(tensor.numel(), out=noise.as_strided([tensor.numel()], [1]))
    return _mix(noise.add_(first), space.like(tensor, torch.int32))


def dithered(value: Tensor, noise: Tensor, column: int, space: Workspace) -> Tensor:
    own = torch.mul(noise, 0x2C1B3C6D + 0x0A3779B2 * column, out=space.like(noise, torch.int32))
    return high_half(value, own.bitwise_right_shift_(16).bitwise_and_(0xFFFF), space)


def _mix(x: Tensor, spare: Tensor) -> Tensor:
    """A hash of 32 bits, in place, with constants from Chris Wellons's hash prospector."""
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1)):
        shifted = torch.bitwise_right_shift(x, shift, out=spare)
        x.bitwise_xor_(shifted.bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)
    return x
