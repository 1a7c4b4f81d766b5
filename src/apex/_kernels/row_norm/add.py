"""total = residual + dropout(x + x_bias), and the norm of total: one pass each way, over rows that fit in registers."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from apex._kernels.column_sums import column_sums
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv
from apex._kernels.row_norm.dropout import factors, keys_of, load_seed, threshold_and_scale
from apex._kernels.row_norm.forward import affine, statistics
from apex._kernels.row_norm.plan import fused_backward, fused_forward
from apex._kernels.row_norm.terms import load_terms, source_of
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
def _total(
    x: tl.tensor,
    residual: tl.tensor,
    x_bias: tl.tensor,
    dropout: tl.tuple,
    start: tl.tensor,
    present: tl.tensor,
    columns: tl.tensor,
    exist: tl.tensor,
) -> tl.tensor:
    """`dropout` is empty, or the other arguments of `factors`."""
    result = load_float(x + start + columns, present & exist)
    if x_bias is not None:
        result += load_float(x_bias + columns, exist)
    if len(dropout) > 0:
        result *= factors(columns, dropout[0], dropout[1], dropout[2])
    if residual is not None:
        result += load_float(residual + start + columns, present & exist)
    return result


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "threshold"])
def _add_row_norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    x_bias: tl.tensor,
    seed: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    parts = cut(0, width, 0, width // ALIGN * ALIGN, ALIGN, 1, ROWS, BLOCK, PIECES)
    row = rows_of(tl.program_id(0), ROWS, 1)
    present, start = row < rows, interior_start(row, width, 0, ALIGN)
    dropout: tl.tuple = ()
    if seed is not None:
        dropout = (keys_of(row, load_seed(seed)), threshold, scale)
    # Measuring from one of a row's elements keeps every digit when the mean dwarfs the spread.
    origin = 0.0 if means is None else _total(x, residual, x_bias, dropout, start, present, 0, True)
    sums: tl.tuple = ()
    for i in tl.static_range(PIECES):  # no store yet, since no load could be moved ahead of it
        exact = _total(x, residual, x_bias, dropout, start, present, parts[i][0], parts[i][2])
        sums += (exact.to(total.dtype.element_ty),)
    values: tl.tuple = ()
    for i in tl.static_range(PIECES):
        tl.store(total + start + parts[i][0], sums[i], present & parts[i][2])
        values += (tl.where(parts[i][2], sums[i].to(tl.float32) - origin, 0.0),)
    mean, rstd = statistics(values, parts, origin, means, rstds, row, present, width, eps, PIECES)
    for i in tl.static_range(PIECES):
        result = affine((values[i] - mean) * rstd, weight, bias, parts[i], ONE_PLUS)
        tl.store(y + start + parts[i][0], result, present & parts[i][2])


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "threshold"])
def _add_row_norm_backward(
    dy: tl.tensor,
    dtotal: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    seed: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    WEIGHT_SHARE: tl.constexpr,
    BIAS_SHARE: tl.constexpr,
    X_BIAS_SHARE: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    STAGES: tl.constexpr,
    HOLD_GAIN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One of `dy` and `dtotal` may be None. `dresidual` is None if it is not wanted, or would equal `dx`."""
    await_previous(EARLY)
    interior = width // ALIGN * ALIGN
    parts = cut(0, width, 0, interior, ALIGN, 1, ROWS, BLOCK, PIECES)
    if seed is not None:
        seed = load_seed(seed)
    gains: tl.tuple = ()
    zeros: tl.tuple = ()
    for i in tl.static_range(PIECES):
        gains += (load_gain(weight, parts[i], ONE_PLUS),)
        zeros += (tl.zeros((ROWS, BLOCK), tl.float32),)
    dweight, dbias, dx_bias = zeros, zeros, zeros

    for tile in tl.range(tl.program_id(0), (rows - 1) // ROWS + 1, tl.num_programs(0), num_stages=STAGES):
        row = rows_of(tile, ROWS, 1)
        present, start = row < rows, interior_start(row, width, 0, ALIGN)
        if dy is not None:
            source = source_of(dy, total, None, means, rstds, row, present, start)
            g: tl.tuple = ()
            normalised: tl.tuple = ()
            products: tl.tuple = ()
            new_dweight: tl.tuple = ()
            new_dbias: tl.tuple = ()
            for i in tl.static_range(PIECES):
                gain = gains[i] if HOLD_GAIN else load_gain(weight, parts[i], ONE_PLUS)
                grad, values = load_terms(source, parts[i], gain, width, None)
                g += (grad * gain,)
                normalised += (values,)
                products += (g[i] * values,)
                new_dweight += (dweight[i] + grad * values,)
                new_dbias += (dbias[i] + grad,)
            dweight, dbias = new_dweight, new_dbias
            slope = row_sum(products, PIECES) / width
            offset = 0.0 if means is None else row_sum(g, PIECES) / width
        if seed is not None:
            keys = keys_of(row, seed)
        new_dx_bias: tl.tuple = ()
        for i in tl.static_range(PIECES):
            at, mask = start + parts[i][0], present & parts[i][2]
            result = zeros[i] if dy is None else source[4] * (g[i] - offset - normalised[i] * slope)
            if dtotal is not None:
                result += load_float(dtotal + at, mask)
            if dresidual is not None:
                tl.store(dresidual + at, result, mask)
            if seed is not None:
                result *= factors(parts[i][0], keys, threshold, scale)
            tl.store(dx + at, result, mask)
            new_dx_bias += (dx_bias[i] + result,)
        dx_bias = new_dx_bias

    share, plane = tl.program_id(0).to(tl.int64) * interior, tl.num_programs(0).to(tl.int64) * interior
    if WEIGHT_SHARE:
        store_share(shares + share, dweight, interior)
        share += plane
    if BIAS_SHARE:
        store_share(shares + share, dbias, interior)
        share += plane
    if X_BIAS_SHARE:
        store_share(shares + share, dx_bias, interior)


def forward(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    x_bias: torch.Tensor | None,
    seed: torch.Tensor | None,
    shape: Sequence[int],
    eps: float,
    centred: bool,
    one_plus: bool,
    dropout: float,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """Returns y in `dtype`, total, and each row's mean (if `centred`) and reciprocal standard deviation."""
    device, width = x.device, math.prod(shape)
    rows, constants = x.numel() // width, fused_forward(width)
    inputs = contiguous(x, residual, weight, bias, x_bias, seed)
    y = torch.empty(x.shape, dtype=dtype, device=device)
    total = torch.empty_like(y, dtype=x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
    rstds = torch.empty(rows, dtype=torch.float32, device=device)
    means = torch.empty_like(rstds) if centred else None
    arguments = (*inputs, y, total, means, rstds, rows, width, eps, *threshold_and_scale(dropout))
    _add_row_norm_forward(device, (cdiv(rows, constants["ROWS"]),), *arguments, ONE_PLUS=one_plus, **constants)
    return y, total, means, rstds


def backward(
    dy: torch.Tensor | None,
    dtotal: torch.Tensor | None,
    total: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    x_bias: torch.Tensor | None,
    seed: torch.Tensor | None,
    means: torch.Tensor | None,
    rstds: torch.Tensor,
    shape: Sequence[int],
    one_plus: bool,
    dropout: float,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    wanted: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:
    """The gradient of x, and those that are `wanted` of the residual (the same tensor, if equal) and the parameters."""
    device, width = total.device, math.prod(shape)
    rows = total.numel() // width
    dx = torch.empty(total.shape, dtype=x_dtype, device=device)
    is_shared = wanted[1] and seed is None and x_dtype == residual_dtype
    dresidual = torch.empty_like(dx, dtype=residual_dtype) if wanted[1] and not is_shared else None
    reached = (None, None, x_bias) if dy is None else (weight, bias, x_bias)
    grads = [p.new_empty(p.shape) if p is not None and is_wanted else None for p, is_wanted in zip(reached, wanted[2:])]
    sums = [grad for grad in grads if grad is not None]
    read = element_bytes(dy, dtotal, None if dy is None else total)
    programs, constants = fused_backward(device, rows, 1, width, 2 + len(sums), read, element_bytes(weight))
    shares = torch.empty((len(sums), programs, width), dtype=torch.float32, device=device) if sums else None
    _add_row_norm_backward(
        device,
        (programs,),
        *contiguous(dy, dtotal, total, weight, means, rstds, seed),
        *(dx, dresidual, shares, rows, width, *threshold_and_scale(dropout)),
        WEIGHT_SHARE=grads[0] is not None,
        BIAS_SHARE=grads[1] is not None,
        X_BIAS_SHARE=grads[2] is not None,
        ONE_PLUS=one_plus,
        **constants,
    )
    if shares is not None:
        column_sums(shares, *sums)
    return dx, dx if is_shared else dresidual, *grads
