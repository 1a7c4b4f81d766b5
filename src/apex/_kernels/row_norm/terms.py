"""What the backward kernels of the row norm read: the gradient, and the normalised input."""

import triton
import triton.language as tl

from apex._kernels.row_norm.tiles import USUAL, load_float


@triton.jit
def source_of(
    dy: tl.tensor,
    saved: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
) -> tl.tuple:
    """Where some rows are, which of them exist, their statistics, and the bias if there is one to take off."""
    mean = 0.0 if means is None else tl.load(means + row, present, other=0.0)
    source: tl.tuple = (dy + start, saved + start, present, mean, tl.load(rstds + row, present, other=0.0))
    if bias is not None:
        source += (bias,)
    return source


@triton.jit
def load_terms(
    source: tl.tuple,
    part: tl.tuple,
    gain: tl.tensor,
    width: tl.tensor,
    least_gain: tl.tensor,
    EVICTION: tl.constexpr = USUAL,
) -> tl.tuple:
    """dy and x̂, zero where masked. x̂ comes from the saved input or, given `least_gain`, from the saved output."""
    dy, saved, present, mean, rstd = source[:5]
    mask = present & part[2]
    values = load_float(saved + part[0], mask, EVICTION)
    if least_gain is None:
        values = (values - mean) * rstd
    else:
        if len(source) > 5:
            values -= load_float(source[5] + part[1], part[2])
        values *= 1.0 / tl.where(gain < 0, tl.minimum(gain, -least_gain), tl.maximum(gain, least_gain))
        bound = 2 * tl.sqrt(width * 1.0)  # |x̂| <= sqrt(width): beyond it is only y's rounding over a tiny gain
        values = tl.where(values > bound, bound, tl.where(values < -bound, -bound, values))
    return load_float(dy + part[0], mask, EVICTION), tl.where(mask, values, 0.0)
