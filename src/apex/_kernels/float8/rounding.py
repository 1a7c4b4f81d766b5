"""Scales, which are powers of 2, and rounding to each format."""

import functools
import struct
from typing import Any

import torch
import triton
import triton.language as tl

_FIELDS = {
    torch.float8_e4m3fn: (3, 7, tl.float8e4nv),
    torch.float8_e5m2: (2, 15, tl.float8e5),
    torch.float8_e4m3fnuz: (3, 8, None),
    torch.float8_e5m2fnuz: (2, 16, None),
}
INFINITE = tl.constexpr(0x7F800000)


@triton.jit
def sizes_of(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the magnitudes. NaN is the largest, so no maximum loses it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def exponent_for(size: tl.tensor, LARGEST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    return tl.minimum(((LARGEST - size) >> 23) & -STEP, 126)


@triton.jit
def power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_for(size: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.where(size < INFINITE, (127 - exponent) << 23, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def rounded(values: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """The bytes of the nearest values. Without a TYPE, which the device must be able to convert to, by arithmetic."""
    if TYPE is not None:
        codes = values.to(TYPE).to(tl.uint8, bitcast=True)
    else:
        size, DROPPED = sizes_of(values), 23 - MANTISSA
        normal = (size - ((127 - BIAS) << 23) + (1 << DROPPED - 1) - 1 + (size >> DROPPED & 1)) >> DROPPED
        # In a sum with this, the last place is the least subnormal.
        shifter = tl.full((), (128 - BIAS + DROPPED) << 23, tl.int32)
        subnormal = sizes_of(tl.abs(values) + shifter.to(tl.float32, bitcast=True)) - shifter
        codes = tl.where(size < (128 - BIAS) << 23, subnormal, normal)
        codes = (codes | tl.where((values < 0) & (codes > 0), 128, 0)).to(tl.uint8)  # AMD's minus zero is NaN
    return codes


@functools.cache
def format_of(dtype: torch.dtype) -> dict[str, Any]:
    """The constants that describe `dtype` to a kernel."""
    mantissa, bias, kind = _FIELDS[dtype]
    target = triton.runtime.driver.active.get_current_target() if isinstance(rounded, triton.JITFunction) else None
    converts = target is not None and target.backend == "cuda" and target.arch >= 89
    (largest,) = struct.unpack("i", struct.pack("f", torch.finfo(dtype).max))
    return {"LARGEST": largest, "MANTISSA": mantissa, "BIAS": bias, "TYPE": kind if converts else None}


def as_bytes(matrix: torch.Tensor | None) -> torch.Tensor | None:
    """Triton refuses a pointer to a type that the device cannot convert to."""
    return matrix if matrix is None or format_of(matrix.dtype)["TYPE"] else matrix.view(torch.uint8)
