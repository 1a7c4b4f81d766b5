"""Adam's moments in a byte each. `apex._ops.multi_tensor.codes` has the twins, and describes the format.

Values come as vectors, and are worked on with a block to a row. Headers are a column.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(32)


@triton.jit
def in_blocks(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, (x.numel // BLOCK, BLOCK))


@triton.jit
def kept(x: tl.tensor, v: tl.tensor) -> tl.tensor:
    """`x`, or zero where `v` is not kept."""
    return tl.where((v.to(tl.int32, bitcast=True) - 0x00800000).to(tl.uint32, bitcast=True) < 0x7E800000, x, 0.0)


@triton.jit
def decode_second(codes: tl.tensor, headers: tl.tensor) -> tl.tensor:
    shift, codes = ((headers >> 16) & 7) + 16, codes.to(tl.int32)
    return tl.where(codes == 0, 0, codes * (1 << shift) + (((headers & 0xFFFF) - 255) << shift)).to(
        tl.float32, bitcast=True
    )


@triton.jit
def decode_first(codes: tl.tensor, headers: tl.tensor, v: tl.tensor) -> tl.tensor:
    scale = (headers & 0x7F800000).to(tl.float32, bitcast=True)
    return codes.to(tl.int8, bitcast=True).to(tl.float32) * scale * tl.sqrt(v)


@triton.jit
def encode_second(v: tl.tensor, noise: tl.tensor) -> tl.tuple:
    """Of `kept` values: the codes, their part of the headers, and what each code other than zero stands for."""
    bits = v.to(tl.int32, bitcast=True)
    high = tl.max(bits, 1, keep_dims=True)
    low = tl.min((bits - 1).to(tl.uint32, bitcast=True), 1, keep_dims=True).to(tl.int32, bitcast=True) + 1
    # The span's own exponent gives the shift, or one less.
    shift = tl.maximum((tl.maximum(high - low, 0).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 134, 16)
    shift = tl.minimum(shift + (((high + (1 << shift) - 1) >> shift) - (low >> shift) > 254).to(tl.int32), 21)
    top = (high + (1 << shift) - 1) >> shift
    fraction = (noise.to(tl.uint32, bitcast=True) >> (32 - shift).to(tl.uint32)).to(tl.int32, bitcast=True)
    rounded = tl.maximum((bits + fraction) >> shift, tl.maximum(top - 254, 0x00800000 >> shift))
    codes = tl.minimum(rounded - (top - 255), bits)  # a kept value's bits are far above 255
    return codes.to(tl.uint8), top + ((shift - 16) << 16), (rounded << shift).to(tl.float32, bitcast=True)


@triton.jit
def encode_first(m: tl.tensor, v: tl.tensor, noise: tl.tensor) -> tl.tuple:
    """The codes, and their part of the headers. No `v` may be zero."""
    ratios = m * tl.rsqrt(v)
    peaks = tl.minimum(tl.maximum(tl.max(tl.abs(ratios), 1, keep_dims=True) * 1.008, 2.0**-54), 2.0**100)
    scales = (peaks.to(tl.int32, bitcast=True) & 0x7F800000) - (6 << 23)
    fixed = tl.fma(ratios, (0x7F000000 - scales).to(tl.float32, bitcast=True), 768.0).to(tl.int32, bitcast=True)
    return ((fixed + (noise & 0x3FFF)) >> 14).to(tl.uint8), scales
