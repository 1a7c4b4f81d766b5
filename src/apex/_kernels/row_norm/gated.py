"""RMS norm times silu(gate), before or after it, in groups: one pass each way, over groups that fit in registers.

A row of the input is `groups` stretches of `width` elements, each normalised by itself. A program keeps to one group,
so that it needs only that group's part of the weight.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from apex._kernels.column_sums import column_sums
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv
from apex._kernels.row_norm.forward import statistics
from apex._kernels.row_norm.plan import fused_backward, fused_forward
from apex._kernels.row_norm.tiles import (
    contiguous,
    cut,
    element_bytes,
    interior_start,
    load_float,
    load_gain,
    row_sum,
    rows_of,
    store_share,
)


@triton.jit
def _silu(z: tl.tensor) -> tl.tuple:
    """Its value and its slope."""
    sigmoid = tl.sigmoid(z)
    value = z * sigmoid
    return value, sigmoid + value * (1.0 - sigmoid)


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "gate_stride"])
def _gated_row_norm_forward(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    rstds: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    GATE_FIRST: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    parts = cut(0, width, 0, width // ALIGN * ALIGN, ALIGN, 1, ROWS, BLOCK, PIECES)
    row, group = rows_of(tl.program_id(0) // groups, ROWS, 1), (tl.program_id(0) % groups).to(tl.int64)
    present, index, column = row < rows, row * groups + group, interior_start(group, width, 0, ALIGN)
    start = interior_start(index, width, 0, ALIGN)
    if weight is not None:
        weight += column
    values: tl.tuple = ()
    gates: tl.tuple = ()
    for i in tl.static_range(PIECES):
        mask = present & parts[i][2]
        value = load_float(x + start + parts[i][0], mask)
        if gate is not None:
            z = load_float(gate + interior_start(row, gate_stride, column, ALIGN) + parts[i][0], mask)
            gates += (_silu(z)[0],)
        values += (value * gates[i] if GATE_FIRST else value,)
    rstd = statistics(values, parts, 0.0, None, rstds, index, present, width, eps, PIECES)[1]
    for i in tl.static_range(PIECES):
        result = values[i] * rstd * load_gain(weight, parts[i], ONE_PLUS)
        if gate is not None and not GATE_FIRST:
            result *= gates[i]
        tl.store(y + start + parts[i][0], result, present & parts[i][2])


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "gate_stride"])
def _gated_row_norm_backward(
    dy: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    rstds: tl.tensor,
    dx: tl.tensor,
    dgate: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    gate_stride: tl.tensor,
    GATE_FIRST: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    HOLD_GAIN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    program, interior = tl.program_id(0), width // ALIGN * ALIGN
    parts = cut(0, width, 0, interior, ALIGN, 1, ROWS, BLOCK, PIECES)
    group = (program % groups).to(tl.int64)
    column = interior_start(group, width, 0, ALIGN)
    if weight is not None:
        weight += column
    gains: tl.tuple = ()
    dweight: tl.tuple = ()
    for i in tl.static_range(PIECES):
        gains += (load_gain(weight, parts[i], ONE_PLUS),)
        dweight += (tl.zeros((ROWS, BLOCK), tl.float32),)

    for tile in tl.range(program // groups, (rows - 1) // ROWS + 1, tl.num_programs(0) // groups, num_stages=STAGES):
        row = rows_of(tile, ROWS, 1)
        present, index = row < rows, row * groups + group
        start, rstd = interior_start(index, width, 0, ALIGN), tl.load(rstds + index, present, other=0.0)
        g: tl.tuple = ()
        normalised: tl.tuple = ()
        products: tl.tuple = ()
        chains: tl.tuple = ()  # the derivatives of x·silu(gate) by x and by the gate
        new_dweight: tl.tuple = ()
        for i in tl.static_range(PIECES):
            at, mask = start + parts[i][0], present & parts[i][2]
            gain = gains[i] if HOLD_GAIN else load_gain(weight, parts[i], ONE_PLUS)
            grad, value = load_float(dy + at, mask), load_float(x + at, mask)
            if gate is not None:
                z = load_float(gate + interior_start(row, gate_stride, column, ALIGN) + parts[i][0], mask)
                silu, silu_slope = _silu(z)
                if GATE_FIRST:
                    chains += ((silu, value * silu_slope),)
                    value *= silu
                else:
                    tl.store(dgate + at, value * rstd * grad * gain * silu_slope, mask)
                    grad *= silu
            g += (grad * gain,)
            normalised += (value * rstd,)
            products += (g[i] * normalised[i],)
            new_dweight += (dweight[i] + grad * normalised[i],)
        dweight = new_dweight
        slope = row_sum(products, PIECES) / width
        for i in tl.static_range(PIECES):
            at, mask = start + parts[i][0], present & parts[i][2]
            result = rstd * (g[i] - normalised[i] * slope)
            if GATE_FIRST:
                tl.store(dgate + at, result * chains[i][1], mask)
                result *= chains[i][0]
            tl.store(dx + at, result, mask)

    if shares is not None:
        store_share(shares + program.to(tl.int64) * interior, dweight, interior)


def _as_rows(gate: torch.Tensor | None, dimensions: int, align: int) -> tuple[torch.Tensor | None, int]:
    """The gate, and the stride of its rows. It is usually a slice of a wider projection, and is read where it lies."""
    if gate is None:
        return None, 0
    sizes, strides = gate.shape, gate.stride()
    width = math.prod(sizes[-dimensions:])
    between = next((strides[i] for i in reversed(range(gate.dim() - dimensions)) if sizes[i] > 1), width)
    dense = [math.prod(sizes[i + 1 :]) for i in range(gate.dim())]
    wanted = [step // width * between for step in dense[:-dimensions]] + dense[-dimensions:]
    is_rows = all(size == 1 or stride == step for size, stride, step in zip(sizes, strides, wanted))
    return (gate, between) if is_rows and between % align == 0 else (gate.contiguous(), width)


def forward(
    x: torch.Tensor,
    gate: torch.Tensor | None,
    weight: torch.Tensor | None,
    shape: Sequence[int],
    width: int,
    eps: float,
    one_plus: bool,
    gate_first: bool,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns y in `dtype`, and the reciprocal root mean square of each group of `width` elements."""
    device, rows, groups = x.device, x.numel() // math.prod(shape), math.prod(shape) // width
    constants = fused_forward(width)
    (x, weight), (gate, gate_stride) = contiguous(x, weight), _as_rows(gate, len(shape), constants["ALIGN"])
    y = torch.empty(x.shape, dtype=dtype, device=device)
    rstds = torch.empty(rows * groups, dtype=torch.float32, device=device)
    grid = (cdiv(rows, constants["ROWS"]) * groups,)
    arguments = (x, gate, weight, y, rstds, rows, groups, width, gate_stride, eps)
    _gated_row_norm_forward(device, grid, *arguments, GATE_FIRST=gate_first, ONE_PLUS=one_plus, **constants)
    return y, rstds


def backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    gate: torch.Tensor | None,
    weight: torch.Tensor | None,
    rstds: torch.Tensor,
    shape: Sequence[int],
    width: int,
    one_plus: bool,
    gate_first: bool,
    wants_weight: bool,
) -> tuple[torch.Tensor | None, ...]:
    """The gradients of x, the gate and the weight."""
    device, rows, groups = x.device, x.numel() // math.prod(shape), math.prod(shape) // width
    held, read = 5 if gate_first else 3, element_bytes(dy, x, gate)
    programs, constants = fused_backward(device, rows, groups, width, held, read, element_bytes(weight))
    dy, x, weight, rstds = contiguous(dy, x, weight, rstds)
    gate, gate_stride = _as_rows(gate, len(shape), constants["ALIGN"])
    dx, dgate, dweight = [t if t is None else t.new_empty(t.shape) for t in (x, gate, weight if wants_weight else None)]
    shares = None if dweight is None else x.new_empty((1, programs, groups * width), dtype=torch.float32)
    arguments = (dy, x, gate, weight, rstds, dx, dgate, shares, rows, groups, width, gate_stride)
    grid = (programs * groups,)
    _gated_row_norm_backward(device, grid, *arguments, GATE_FIRST=gate_first, ONE_PLUS=one_plus, **constants)
    if shares is not None:
        column_sums(shares, dweight)
    return dx, dgate, dweight
