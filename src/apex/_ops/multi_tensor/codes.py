"""Adam's moments in a byte each. Every `BLOCK` elements, in memory order, share an int32 header.

The second moment v is a float with as many bits of mantissa, from 7 down to 2, as let 255 codes span its block. Its
code is the float32's bits from `shift` up, counted so that 255 is `top`. 0 is zero. A value too small for the span is
raised to code 1, which can only shorten a step.

The first moment is kept as m/√v, which is of one size however much the elements differ: a signed code, times the
block's power of two. So rounding can never leave a large m over a small v.

Both are rounded at random, or a value would stop decaying once it changed by less than half a code. Decoded, v is
exact in bfloat16, and m is near enough to give the same codes again. What is not finite, or is subnormal, becomes zero.

    header = the power of two's bits as a float32  |  (shift − 16) << 16  |  top
"""

import torch
from torch import Tensor

from apex._ops.multi_tensor.workspace import Workspace

BLOCK = 32
FIRST, SECOND = 2, 3  # the lists that may hold codes
BYTES_PER_ELEMENT, BYTES_PER_TENSOR = 32, 4096  # the most that reading or writing one tensor takes from the workspace

_LEAST, _BEYOND = 0x00800000, 0x7F000000  # bits of the v that are kept
_EXPONENT = 0x7F800000
_ALLOCATING = Workspace()


def header_count(elements: int) -> int:
    return -(-elements // BLOCK)


def decode_second(codes: Tensor, headers: Tensor, out: Tensor, space: Workspace = _ALLOCATING) -> Tensor:
    """Into `out`, which is dense and laid out like `codes`, as are all tensors here."""
    bits, (part, zero) = _in_blocks(codes, torch.int32, space), _for_each_block(headers, 2, space)
    is_zero = torch.eq(bits, 0, out=space.like(bits, torch.bool))
    bits.add_(torch.bitwise_and(headers[:, None], 0xFFFF, out=zero).sub_(255))
    bits.bitwise_left_shift_(torch.bitwise_right_shift(headers[:, None], 16, out=part).bitwise_and_(7).add_(16))
    return _from_blocks(bits.masked_fill_(is_zero, 0).view(torch.float32), out)


def decode_first(codes: Tensor, headers: Tensor, v: Tensor, out: Tensor, space: Workspace = _ALLOCATING) -> Tensor:
    values, (scales,) = _in_blocks(codes.view(torch.int8), torch.float32, space), _for_each_block(headers, 1, space)
    values.mul_(torch.bitwise_and(headers[:, None], _EXPONENT, out=scales).view(torch.float32))
    return _from_blocks(values.mul_(_kept_bits(v, space)[0].view(torch.float32).sqrt_()), out)


def encode(
    m: Tensor | None, v: Tensor, codes_second: bool, noise: Tensor | None, space: Workspace = _ALLOCATING
) -> tuple[dict[int, Tensor], Tensor]:
    """The codes by their list, and the headers. Without `noise`, values go to the nearest code."""
    bits, is_zero = _kept_bits(v, space)
    spare, found = space.like(bits, torch.int32), {}
    headers = space.flat(len(bits), torch.int32, v.device).zero_()
    if codes_second:
        _encode_second(bits, is_zero, noise, headers[:, None], spare, space)
        found[SECOND] = _from_blocks(spare, space.like(v, torch.uint8))
    if m is not None:
        ratios = _in_blocks(m, torch.float32, space).mul_(bits.view(torch.float32).rsqrt_()).masked_fill_(is_zero, 0)
        _encode_first(ratios.nan_to_num_(0, 0, 0), noise, headers[:, None], spare, space)
        found[FIRST] = _from_blocks(ratios.view(torch.int32), space.like(v, torch.uint8))
    return found, headers


def _encode_second(
    bits: Tensor, is_zero: Tensor, noise: Tensor | None, headers: Tensor, codes: Tensor, space: Workspace
) -> None:
    """Leaves the rounded values in `bits`."""
    high, low, shift, top, part = _for_each_block(headers, 5, space)
    torch.amax(bits, 1, keepdim=True, out=high)
    torch.amin(codes.copy_(bits).masked_fill_(is_zero, _BEYOND), 1, keepdim=True, out=low)
    shift.fill_(16)
    for tried in range(16, 21):
        torch.add(high, 2**tried - 1, out=top).bitwise_right_shift_(tried)
        shift.add_(top.sub_(torch.bitwise_right_shift(low, tried, out=part)).gt_(254))
    below_one = part.fill_(1).bitwise_left_shift_(shift).sub_(1)
    torch.add(high, below_one, out=top).bitwise_right_shift_(shift)
    if noise is None:
        bits.add_(below_one.bitwise_right_shift_(1))
    else:
        fractions = _copied(noise, codes).bitwise_right_shift_(11).bitwise_and_(2**21 - 1)  # m takes the low bits
        bits.add_(fractions.bitwise_right_shift_(torch.neg(shift, out=part).add_(21)))
    torch.maximum(bits.bitwise_right_shift_(shift), torch.sub(top, 254, out=part), out=bits)
    torch.sub(bits, part.sub_(1), out=codes).masked_fill_(is_zero, 0)
    bits.bitwise_left_shift_(shift)
    headers.add_(top).add_(shift.sub_(16).bitwise_left_shift_(16))


def _encode_first(ratios: Tensor, noise: Tensor | None, headers: Tensor, spare: Tensor, space: Workspace) -> None:
    """Leaves the codes in the low bytes of `ratios`."""
    (scales,) = _for_each_block(headers, 1, space)
    peaks = torch.amax(torch.abs(ratios, out=spare.view(torch.float32)), 1, True, out=scales.view(torch.float32))
    peaks.mul_(128 / 127.5 if noise is None else 1.008).clamp_(2.0**-54, 2.0**100)
    headers.add_(scales.bitwise_and_(_EXPONENT).sub_(6 << 23))
    fixed = ratios.div_(peaks).clamp_(-127, 127).add_(768).view(torch.int32)  # with 14 bits after the point
    fixed.add_(2**13 if noise is None else _copied(noise, spare).bitwise_and_(2**14 - 1))
    fixed.bitwise_right_shift_(14).bitwise_and_(255)


def _copied(noise: Tensor, out: Tensor) -> Tensor:
    out.view(-1)[: noise.numel()].copy_(_in_memory_order(noise))
    return out


def _kept_bits(v: Tensor, space: Workspace) -> tuple[Tensor, Tensor]:
    """Also where they are zero."""
    bits = _in_blocks(v, torch.float32, space).view(torch.int32)
    is_zero = torch.lt(bits, _LEAST, out=space.like(bits, torch.bool))
    is_zero.logical_or_(torch.ge(bits, _BEYOND, out=space.like(bits, torch.bool)))
    return bits.masked_fill_(is_zero, 0), is_zero


def _in_blocks(tensor: Tensor, dtype: torch.dtype, space: Workspace) -> Tensor:
    flat = space.flat(header_count(count := tensor.numel()) * BLOCK, dtype, tensor.device)
    flat[:count].copy_(_in_memory_order(tensor))
    flat[count:].zero_()
    return flat.view(-1, BLOCK)


def _from_blocks(blocks: Tensor, out: Tensor) -> Tensor:
    _in_memory_order(out).copy_(blocks.view(-1)[: out.numel()])
    return out


def _for_each_block(headers: Tensor, count: int, space: Workspace) -> list[Tensor]:
    return [space.flat(len(headers), torch.int32, headers.device)[:, None] for _ in range(count)]


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1])
