"""Rotary embedding after a norm: the backward pass.

A persistent grid strides over the tiles. Each program sums its share of the weights' gradients in registers, and a
second kernel adds the shares in a fixed order, so results repeat bit for bit.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.column_sums import column_sums
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher
from apex._kernels.rotary import plan
from apex._kernels.rotary.tiles import (
    as_float,
    columns_of,
    load_gain,
    load_pieces,
    load_table,
    mean_product,
    pieces_of,
    store_piece,
    times,
    turn,
)


@triton.jit
def _pull_back(
    loaded: tl.tuple,
    out: tl.tuple,
    pieces: tl.tuple,
    columns: tl.tuple,
    tables: tl.tuple,
    gain: tl.tuple,
    sums: tl.tuple,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Stores dx from the `loaded` dy and x, and returns `sums` with their terms of the weight's gradient."""
    for i in tl.static_range(len(pieces)):
        grad = turn(as_float(loaded[0][i]), tables, columns, INTERLEAVED, TURNED < WIDTH, True)
        x = as_float(loaded[1][i])
        rstd = tl.where(pieces[i][3], tl.rsqrt(mean_product(x, x, WIDTH) + eps), 0.0)  # eps may be 0
        normalised, g = (x[0] * rstd, x[1] * rstd), times(grad, gain)
        sums = (sums[0] + grad[0] * normalised[0], sums[1] + grad[1] * normalised[1])
        slope = mean_product(g, normalised, WIDTH)
        dx = (rstd * (g[0] - normalised[0] * slope), rstd * (g[1] - normalised[1] * slope))
        store_piece(out, pieces[i], columns, dx)
    return sums


@triton.jit
def _store_share(share: tl.tensor, columns: tl.tuple, sums: tl.tuple) -> None:
    for i in tl.static_range(2):
        tl.store(share + columns[0][i], tl.sum(sums[i], 0, keep_dims=True), columns[1][i])


@Launcher
@triton.jit(do_not_specialize=["tiles", *plan.unspecialised("q_grad", "k_grad", "q", "k", "dq", "dk")])
def _rotary_norm_backward(
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    shares: tl.tensor,
    eps: tl.tensor,
    tiles: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    cos_sample: tl.tensor,
    cos_position: tl.tensor,
    cos_feature: tl.tensor,
    sin_sample: tl.tensor,
    sin_position: tl.tensor,
    sin_feature: tl.tensor,
    q_grad_sample: tl.tensor,
    q_grad_position: tl.tensor,
    q_grad_head: tl.tensor,
    q_grad_feature: tl.tensor,
    k_grad_sample: tl.tensor,
    k_grad_position: tl.tensor,
    k_grad_head: tl.tensor,
    k_grad_feature: tl.tensor,
    q_sample: tl.tensor,
    q_position: tl.tensor,
    q_head: tl.tensor,
    q_feature: tl.tensor,
    k_sample: tl.tensor,
    k_position: tl.tensor,
    k_head: tl.tensor,
    k_feature: tl.tensor,
    dq_sample: tl.tensor,
    dq_position: tl.tensor,
    dq_head: tl.tensor,
    dk_sample: tl.tensor,
    dk_position: tl.tensor,
    dk_head: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    BANDS: tl.constexpr,
    BLOCK: tl.constexpr,
    ONE_PLUS: tl.constexpr,
    Q_SHARE: tl.constexpr,
    K_SHARE: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns = columns_of(WIDTH, TURNED, INTERLEAVED, BLOCK)
    await_previous(EARLY)
    q_gain, k_gain = load_gain(q_weight, columns, ONE_PLUS, ROWS), load_gain(k_weight, columns, ONE_PLUS, ROWS)
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    q_sums, k_sums = (zeros, zeros), (zeros, zeros)
    for tile in tl.range(program, tiles, programs, num_stages=STAGES):
        q_pieces = pieces_of(tile, batch, length, Q_HEADS, ALIGN, ROWS, HEADS, BANDS)
        cos_pair = load_table((cos, cos_sample, cos_position, 0, cos_feature), q_pieces[0], length, columns, ALIGN)
        sin_pair = load_table((sin, sin_sample, sin_position, 0, sin_feature), q_pieces[0], length, columns, ALIGN)
        q_loaded = (
            load_pieces((q_grad, q_grad_sample, q_grad_position, q_grad_head, q_grad_feature), q_pieces, columns),
            load_pieces((q, q_sample, q_position, q_head, q_feature), q_pieces, columns),
        )
        if k is not None:
            k_pieces = pieces_of(tile, batch, length, K_HEADS, ALIGN, ROWS, HEADS, BANDS)
            k_loaded = (
                load_pieces((k_grad, k_grad_sample, k_grad_position, k_grad_head, k_grad_feature), k_pieces, columns),
                load_pieces((k, k_sample, k_position, k_head, k_feature), k_pieces, columns),
            )
        tables = (cos_pair, sin_pair)
        q_view = (dq, dq_sample, dq_position, dq_head, 1)
        q_sums = _pull_back(
            q_loaded, q_view, q_pieces, columns, tables, q_gain, q_sums, eps, WIDTH, TURNED, INTERLEAVED
        )
        if k is not None:
            k_view = (dk, dk_sample, dk_position, dk_head, 1)
            k_sums = _pull_back(
                k_loaded, k_view, k_pieces, columns, tables, k_gain, k_sums, eps, WIDTH, TURNED, INTERLEAVED
            )
    if Q_SHARE:
        _store_share(shares + program * WIDTH, columns, q_sums)
    if K_SHARE:
        _store_share(shares + (Q_SHARE * programs + program) * WIDTH, columns, k_sums)


def backward(
    q_grad: Tensor,
    k_grad: Tensor | None,
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    heads_dim: int,
    eps: float,
    one_plus: bool,
    q_order: Sequence[int],
    k_order: Sequence[int],
    weights_wanted: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k and their weights. Without `k_grad`, k and its weight are left out."""
    if k_grad is None:
        k = k_weight = None
    outputs = plan.empty_in_order(q, q_order, q.dtype), None if k is None else plan.empty_in_order(k, k_order, k.dtype)
    weights = plan.dense(q_weight), plan.dense(k_weight)
    dweights = [
        w.new_empty(w.shape) if w is not None and wanted else None for w, wanted in zip(weights, weights_wanted)
    ]
    summed = [dweight for dweight in dweights if dweight is not None]
    inputs = (q_grad, k_grad, q, k)
    tiling = plan.plan(plan.NORM_BACKWARD, (cos, sin), inputs, outputs, heads_dim, interleaved)
    programs, stages = plan.programs_and_stages(tiling, (cos, sin), inputs)
    shares = q.new_empty((len(summed), programs, q.shape[3]), dtype=torch.float32) if summed else None
    _rotary_norm_backward(
        q.device,
        (programs,),
        *(*inputs, *outputs, *weights, cos, sin, shares, eps, tiling.tiles, *tiling.sizes),
        **tiling.constants,
        ONE_PLUS=one_plus,
        Q_SHARE=int(dweights[0] is not None),
        K_SHARE=int(dweights[1] is not None),
        STAGES=stages,
    )
    if shares is not None:
        column_sums(shares, *summed)
    return *outputs, *dweights
