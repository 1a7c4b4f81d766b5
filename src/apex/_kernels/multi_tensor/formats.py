"""Ways to keep float32 values in bfloat16. `apex._ops.multi_tensor.formats` has the twins, and describes them."""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def join(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    bits = high.to(tl.int32, bitcast=True)
    return (bits + tl.where(high == 0, tl.maximum(low.to(tl.int32), 0), low)).to(tl.float32, bitcast=True)


@triton.jit
def high_half(value: tl.tensor, addend: tl.tensor) -> tl.tensor:
    bits = tl.where(value == value, (value.to(tl.int32, bitcast=True) + addend) >> 16, 0x7FC0)
    return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def nearest(value: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The interpreter's cast truncates, and a weight that its master does not round to looks newly written."""
    if _IS_INTERPRETED and tl.bfloat16 == TYPE:
        result = high_half(value, 0x7FFF + ((value.to(tl.int32, bitcast=True) >> 16) & 1))
    else:
        result = value.to(TYPE)
    return result


@triton.jit
def low_half(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True).to(tl.int16)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def dithered(value: tl.tensor, noise: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return high_half(value, ((noise * (0x2C1B3C6D + 0x0A3779B2 * COLUMN)) >> 16) & 0xFFFF)
