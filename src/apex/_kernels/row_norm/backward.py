"""Layer norm and RMS norm: the backward pass.

A persistent grid strides over the rows. Each program sums its share of the parameters' gradients in registers, and a
second kernel adds the shares in a fixed order, so results repeat bit for bit.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from apex._kernels.column_sums import column_sums
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors, shared_memory
from apex._kernels.row_norm.plan import (
    HOLD_UP_TO,
    MOST_STRETCHES,
    STRETCH,
    alignment,
    backward_schedule,
    count_stretches,
    stages_that_fit,
    wide_schedule,
)
from apex._kernels.row_norm.terms import load_terms, source_of
from apex._kernels.row_norm.tiles import (
    contiguous,
    cut,
    edges,
    interior_start,
    load_gain,
    measure_row,
    piece,
    row_sum,
    rows_of,
    shifted,
    stretch_of,
)
from apex._kernels.row_norm.wide_backward import _row_norm_backward_wide


@Launcher
@triton.jit(do_not_specialize=["width"])
def _row_norm_sums(
    dy: tl.tensor,
    saved: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    least_gain: tl.tensor,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    PERIOD: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Σ g·x̂ and Σ g of one stretch, with g = dy·gain. Rows go backwards, so the next kernel finds its first in L2."""
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    head, interior = measure_row((row % PERIOD).to(tl.int32), width, ALIGN, PERIOD)
    first, length = stretch_of(interior, ALIGN, BLOCK)
    await_previous(EARLY)
    source = source_of(dy, saved, bias, means, rstds, row, True, interior_start(row, width, head, ALIGN))
    products = tl.zeros((BLOCK,), tl.float32)
    totals = tl.zeros((BLOCK,), tl.float32)
    for i in range((length - 1) // BLOCK + 1):
        part = piece(first + i * BLOCK + tl.arange(0, BLOCK), width, head, first + length)
        gain = load_gain(weight, part, ONE_PLUS)
        grad, normalised = load_terms(source, part, gain, width, least_gain)
        products += grad * gain * normalised
        totals += grad * gain
    ends = edges(tl.arange(0, 16), width, head, interior, tl.program_id(1) == 0 if PERIOD > 1 else False)
    end_gain = load_gain(weight, ends, ONE_PLUS)
    end_grad, end_normalised = load_terms(source, ends, end_gain, width, least_gain)
    sums += 2 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(sums, tl.sum(products) + tl.sum(end_grad * end_gain * end_normalised))
    tl.store(sums + 1, tl.sum(totals) + tl.sum(end_grad * end_gain))


@triton.jit
def _load_sum(sums: tl.tensor, row: tl.tensor, present: tl.tensor, stretches: tl.tensor) -> tl.tensor:
    if stretches is None:
        total = tl.load(sums + 2 * row, present, other=0.0)
    else:
        stretch = tl.arange(0, MOST_STRETCHES)[None, :]
        total = tl.sum(tl.load(sums + 2 * (row * stretches + stretch), present & (stretch < stretches), other=0.0))
    return total


@Launcher
@triton.jit(do_not_specialize=["rows", "programs", "bands", "stretches", "width"])
def _row_norm_backward(
    dy: tl.tensor,
    saved: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    sums: tl.tensor,
    dx: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    bands: tl.tensor,
    stretches: tl.tensor,
    width: tl.tensor,
    least_gain: tl.tensor,
    CENTRED: tl.constexpr,
    BIAS_SHARE: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    PERIOD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    HOLD_GAIN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`programs` is a multiple of PERIOD, so all the rows of one program are cut alike."""
    await_previous(EARLY)
    program, first = tl.program_id(0), 0
    if sums is not None:
        program, first = program // bands, program % bands * (PIECES * BLOCK)
    head, interior = measure_row(program % PERIOD, width, ALIGN, PERIOD)
    parts = cut(first, width, head, interior, ALIGN, PERIOD, ROWS, BLOCK, PIECES)
    gains: tl.tuple = ()
    dweight: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        gains += (load_gain(weight, parts[i], ONE_PLUS),)
        dweight += (tl.zeros((ROWS, parts[i][0].shape[1]), tl.float32),)
    dbias = dweight

    for tile in tl.range(program, (rows - 1) // ROWS + 1, programs, num_stages=STAGES):
        row = rows_of(tile, ROWS, PERIOD)
        present, start = row < rows, interior_start(row, width, head, ALIGN)
        source = source_of(dy, saved, bias, means, rstds, row, present, start)
        g: tl.tuple = ()
        normalised: tl.tuple = ()
        products: tl.tuple = ()
        new_dweight: tl.tuple = ()
        new_dbias: tl.tuple = ()
        for i in tl.static_range(len(parts)):
            gain = gains[i] if HOLD_GAIN else load_gain(weight, parts[i], ONE_PLUS)
            grad, values = load_terms(source, parts[i], gain, width, least_gain)
            g += (grad * gain,)
            normalised += (values,)
            products += (g[i] * values,)
            new_dweight += (dweight[i] + grad * values,)
            new_dbias += (dbias[i] + grad,)
        dweight, dbias = new_dweight, new_dbias
        if sums is None:
            product = row_sum(products, PIECES)
            total = row_sum(g, PIECES) if CENTRED else 0.0
        else:
            product = _load_sum(sums, row, present, stretches)
            total = _load_sum(sums + 1, row, present, stretches) if CENTRED else 0.0
        for i in tl.static_range(len(parts)):
            result = source[4] * (g[i] - total / width - normalised[i] * (product / width))
            tl.store(dx + start + parts[i][0], result, present & parts[i][2])

    if shares is not None:
        columns = cut(first, width, head, interior, ALIGN, PERIOD, 1, BLOCK, PIECES)
        shares += program.to(tl.int64) * (width // ALIGN * ALIGN if PERIOD == 1 else width) + head
        biases = shares + programs.to(tl.int64) * (width // ALIGN * ALIGN if PERIOD == 1 else width)
        for i in tl.static_range(len(parts)):
            tl.store(shares + columns[i][0], tl.sum(dweight[i], 0, keep_dims=True), columns[i][2])
            if BIAS_SHARE:
                tl.store(biases + columns[i][0], tl.sum(dbias[i], 0, keep_dims=True), columns[i][2])


def backward(
    dy: torch.Tensor,
    saved: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    means: torch.Tensor | None,
    rstds: torch.Tensor,
    shape: Sequence[int],
    least_gain: float | None,
    centred: bool,
    one_plus: bool,
    dtype: torch.dtype,
    parameters: bool,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """dx in `dtype` and, for `parameters`, dweight and dbias. Given `least_gain`, `saved` is the output."""
    device, width = saved.device, math.prod(shape)
    dy, saved, weight, bias, means, rstds = contiguous(dy, saved, weight, bias, means, rstds)
    dx = torch.empty_like(saved) if dtype == saved.dtype else torch.empty_like(saved, dtype=dtype)
    dweight, dbias = [torch.empty_like(p) if parameters and p is not None else None for p in (weight, bias)]
    planes = 2 if dbias is not None else 1 if dweight is not None else 0
    bias = None if least_gain is None else bias
    sizes = [0 if tensor is None else tensor.element_size() for tensor in (dy, saved, weight, bias)]
    rows, (align, period) = saved.numel() // width, alignment(width, min(sizes[:2]))
    interior = width // align * align
    schedule = backward_schedule(interior, align, period, planes, sizes[0] + sizes[1])
    is_held = schedule.block * schedule.pieces >= interior
    is_cheap_to_repeat = least_gain is None and sizes[:2] == [2, 2]
    wide = wide_schedule(device, rows, width, planes, centred) if is_cheap_to_repeat and not is_held else None
    schedule = wide or schedule
    bands = cdiv(interior, schedule.block * schedule.pieces)
    resident = multiprocessors(device) * schedule.programs_per_multiprocessor
    programs = period * min(cdiv(rows, schedule.rows * period), max(1, resident // (bands * period)))
    shares = torch.empty((planes, programs, width), dtype=torch.float32, device=device) if planes else None

    holds_gain = not wide and schedule.block * schedule.pieces <= HOLD_UP_TO
    gain_bytes, staged = 0 if holds_gain else sizes[2] + sizes[3], schedule._replace(pieces=1) if wide else schedule
    constants = {"CENTRED": centred, "BIAS_SHARE": planes == 2, "BLOCK": schedule.block, "PIECES": schedule.pieces}
    constants |= {"STAGES": stages_that_fit(staged, sizes[0] + sizes[1], gain_bytes, shared_memory(device))}
    constants |= {"ONE_PLUS": one_plus, "num_warps": schedule.warps}
    if wide:
        arguments = (dy, saved, weight, means, rstds, dx, shares, rows, programs, bands, width)
        _row_norm_backward_wide(device, (programs * bands,), *arguments, **constants)
    else:
        inputs = (dy, saved, *shifted(weight, bias, width, period), means, rstds)
        sums, stretches, layout = None, 1, {"ALIGN": align, "PERIOD": period}
        if not is_held:
            stretches = count_stretches(rows, width, device)
            sums = torch.empty((rows, stretches, 2), dtype=torch.float32, device=device)
            for_sums = (*inputs, sums, width, least_gain)
            _row_norm_sums(device, (rows, stretches), *for_sums, ONE_PLUS=one_plus, **layout, **STRETCH)
        counts = (rows, programs, bands, stretches if stretches > 1 else None, width)
        constants |= {"ROWS": schedule.rows, "HOLD_GAIN": holds_gain, **layout}
        _row_norm_backward(device, (programs * bands,), *inputs, sums, dx, shares, *counts, least_gain, **constants)
    if shares is not None:
        column_sums(shares, dweight, dbias)
    return dx, dweight, dbias
