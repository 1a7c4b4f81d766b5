"""Rotary embedding: the forward pass. Without a norm it is linear, and its adjoint is the backward pass."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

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
def _finish(
    pairs: tl.tuple,
    out: tl.tuple,
    pieces: tl.tuple,
    columns: tl.tuple,
    tables: tl.tuple,
    gain: tl.tuple,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ADJOINT: tl.constexpr,
) -> None:
    for i in tl.static_range(len(pieces)):
        x = as_float(pairs[i])
        if eps is not None:
            rstd = tl.rsqrt(mean_product(x, x, WIDTH) + eps)
            x = times((x[0] * rstd, x[1] * rstd), gain)
        store_piece(out, pieces[i], columns, turn(x, tables, columns, INTERLEAVED, TURNED < WIDTH, ADJOINT))


@Launcher
@triton.jit(do_not_specialize=plan.unspecialised("q", "k", "q_out", "k_out"))
def _rotary(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    cos_sample: tl.tensor,
    cos_position: tl.tensor,
    cos_feature: tl.tensor,
    sin_sample: tl.tensor,
    sin_position: tl.tensor,
    sin_feature: tl.tensor,
    q_sample: tl.tensor,
    q_position: tl.tensor,
    q_head: tl.tensor,
    q_feature: tl.tensor,
    k_sample: tl.tensor,
    k_position: tl.tensor,
    k_head: tl.tensor,
    k_feature: tl.tensor,
    q_out_sample: tl.tensor,
    q_out_position: tl.tensor,
    q_out_head: tl.tensor,
    k_out_sample: tl.tensor,
    k_out_position: tl.tensor,
    k_out_head: tl.tensor,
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
    ADJOINT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program for each tile. Without `eps` there is no norm."""
    tile, columns = tl.program_id(0), columns_of(WIDTH, TURNED, INTERLEAVED, BLOCK)
    q_pieces = pieces_of(tile, batch, length, Q_HEADS, ALIGN, ROWS, HEADS, BANDS)
    await_previous(EARLY)
    cos_pair = load_table((cos, cos_sample, cos_position, 0, cos_feature), q_pieces[0], length, columns, ALIGN)
    sin_pair = load_table((sin, sin_sample, sin_position, 0, sin_feature), q_pieces[0], length, columns, ALIGN)
    q_gain, k_gain = load_gain(q_weight, columns, ONE_PLUS, ROWS), load_gain(k_weight, columns, ONE_PLUS, ROWS)
    q_pairs = load_pieces((q, q_sample, q_position, q_head, q_feature), q_pieces, columns)
    if k is not None:
        k_pieces = pieces_of(tile, batch, length, K_HEADS, ALIGN, ROWS, HEADS, BANDS)
        k_pairs = load_pieces((k, k_sample, k_position, k_head, k_feature), k_pieces, columns)
    tables = (cos_pair, sin_pair)
    q_view = (q_out, q_out_sample, q_out_position, q_out_head, 1)
    _finish(q_pairs, q_view, q_pieces, columns, tables, q_gain, eps, WIDTH, TURNED, INTERLEAVED, ADJOINT)
    if k is not None:
        k_view = (k_out, k_out_sample, k_out_position, k_out_head, 1)
        _finish(k_pairs, k_view, k_pieces, columns, tables, k_gain, eps, WIDTH, TURNED, INTERLEAVED, ADJOINT)


def rotate(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    heads_dim: int,
    eps: float | None,
    one_plus: bool,
    q_order: Sequence[int],
    k_order: Sequence[int],
    q_dtype: torch.dtype,
    k_dtype: torch.dtype,
    adjoint: bool,
) -> tuple[Tensor, Tensor | None]:
    """The orders in memory and the dtypes are those of the results."""
    outputs = plan.empty_in_order(q, q_order, q_dtype), None if k is None else plan.empty_in_order(k, k_order, k_dtype)
    budget = plan.ROTATION if eps is None else plan.NORM_FORWARD
    tiles, sizes, constants = plan.plan(budget, (cos, sin), (q, k), outputs, heads_dim, interleaved)
    tensors = (q, k, *outputs, plan.dense(q_weight), plan.dense(k_weight), cos, sin)
    _rotary(q.device, (tiles,), *tensors, eps, *sizes, **constants, ONE_PLUS=one_plus, ADJOINT=adjoint)
    return outputs
