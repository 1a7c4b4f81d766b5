"""The backward pass of rows that are too wide for registers, but of which the L2 cache holds one for each program.

A program reads a row for its sums, and then its band of that row again, from the cache. Only the running sums of the
parameters' gradients stay in registers.
"""

import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher
from apex._kernels.row_norm.terms import load_terms, source_of
from apex._kernels.row_norm.tiles import load_gain, piece


@Launcher
@triton.jit(do_not_specialize=["rows", "programs", "bands", "width"])
def _row_norm_backward_wide(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    dx: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    bands: tl.tensor,
    width: tl.tensor,
    CENTRED: tl.constexpr,
    BIAS_SHARE: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    width = width // 8 * 8  # tells the compiler how wide an access may be
    program, lanes = tl.program_id(0) // bands, tl.arange(0, BLOCK)
    first = tl.program_id(0) % bands * (PIECES * BLOCK)
    dweight: tl.tuple = ()
    for _ in tl.static_range(PIECES):
        dweight += (tl.zeros((BLOCK,), tl.float32),)
    dbias = dweight

    for row in range(program, rows, programs):
        start = tl.cast(row, tl.int64) * width
        source = source_of(dy, x, None, means, rstds, row, True, start)
        products, totals = tl.zeros((BLOCK // 8,), tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
        for column in tl.range(0, width, BLOCK, num_stages=STAGES):
            part = piece(column + lanes, width, 0, width)
            gain = load_gain(weight, part, ONE_PLUS)
            grad, normalised = load_terms(source, part, gain, width, None)
            products += tl.sum(tl.reshape(grad * gain * normalised, (BLOCK // 8, 8)), 1)  # within each thread
            totals += tl.sum(tl.reshape(grad * gain, (BLOCK // 8, 8)), 1)
        slope, offset = tl.sum(products) / width, tl.sum(totals) / width if CENTRED else 0.0
        new_dweight: tl.tuple = ()
        new_dbias: tl.tuple = ()
        for i in tl.static_range(PIECES):
            part = piece(first + i * BLOCK + lanes, width, 0, width)
            gain = load_gain(weight, part, ONE_PLUS)
            grad, normalised = load_terms(source, part, gain, width, None, "evict_first")
            new_dweight += (dweight[i] + grad * normalised,)
            new_dbias += (dbias[i] + grad,)
            result = source[4] * (grad * gain - offset - normalised * slope)
            tl.store(dx + start + part[0], result, part[2], eviction_policy="evict_first")
        dweight, dbias = new_dweight, new_dbias

    if shares is not None:
        for i in tl.static_range(PIECES):
            columns = first + i * BLOCK + lanes
            tl.store(shares + program * width + columns, dweight[i], columns < width)
            if BIAS_SHARE:
                tl.store(shares + (programs + program) * width + columns, dbias[i], columns < width)
