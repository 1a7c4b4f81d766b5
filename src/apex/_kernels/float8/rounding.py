"""Scales, which are powers of 2, and rounding to each format."""

import functools
import struct
from typing import Any

import torch
import triton
import triton.language as tl

_FIELDS = {
    torch.float8_e4m3fn: (3, 7, "e4m3"),
    torch.float8_e5m2: (2, 15, "e5m2"),
    torch.float8_e4m3fnuz: (3, 8, None),
    torch.float8_e5m2fnuz: (2, 16, None),
}
# Not Triton's own conversion: ptxas before 13 reads its 16-bit results too early if they are both stored and turned.
_CONVERSION = """{{
    .reg .b16 low, high;
    cvt.rn.satfinite.{0}x2.f32 low, $2, $1;
    cvt.rn.satfinite.{0}x2.f32 high, $4, $3;
    mov.b32 $0, {{low, high}};
}}"""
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
def rounded(values: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, INSTRUCTION: tl.constexpr) -> tl.tensor:
    """The bytes of the nearest values: by the device's instruction, or without one by arithmetic."""
    if INSTRUCTION is not None:
        codes = tl.inline_asm_elementwise(INSTRUCTION, "=r,f,f,f,f", [values], tl.uint8, True, 4)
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
    converts = kind is not None and target is not None and target.backend == "cuda" and target.arch >= 89
    (largest,) = struct.unpack("i", struct.pack("f", torch.finfo(dtype).max))
    return {
        "LARGEST": largest,
        "MANTISSA": mantissa,
        "BIAS": bias,
        "INSTRUCTION": _CONVERSION.format(kind) if converts else None,
    }


def as_bytes(matrix: torch.Tensor | None) -> torch.Tensor | None:
    """Triton refuses a pointer to a type that the device cannot convert to."""
    return matrix if matrix is None or format_of(matrix.dtype)["INSTRUCTION"] else matrix.view(torch.uint8)
