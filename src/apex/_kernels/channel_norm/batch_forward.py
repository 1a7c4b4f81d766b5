"""Batch norm: the statistics, and the output. `_ops/batch_norm/passes.py` has the same functions in PyTorch.

`moments` is one vector: each feature's mean, then its biased variance, then the count of values in a feature.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.channel_norm import batch_plan as plans
from apex._kernels.channel_norm.statistics import SIZES, load_affine, locate, pair_at, partial_moments, tile_at
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher
from apex._runtime.replay import replayed


@triton.jit
def feature_of(channel: tl.tensor, inner: tl.tensor, period: tl.tensor) -> tl.tensor:
    if inner is not None:
        channel = channel // inner
    if period is not None:
        channel = channel % period
    return channel


@triton.jit
def load_spread(
    moments: tl.tensor, eps: tl.tensor, feature: tl.tensor, present: tl.tensor, features: tl.tensor
) -> tl.tensor:
    """1 / sqrt(variance + eps). Without `eps`, `moments` holds that in the place of the variance."""
    spread = tl.load(moments + features + feature, present, other=1.0)
    return spread if eps is None else tl.rsqrt(spread + eps)


@triton.jit
def load_norm(
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    feature: tl.tensor,
    present: tl.tensor,
    features: tl.tensor,
) -> tl.tuple:
    """mean, rstd, scale and shift, where the norm is (x − mean)·scale + shift."""
    gain, shift = load_affine(weight, bias, feature, present)
    rstd = load_spread(moments, eps, feature, present, features)
    return tl.load(moments + feature, present, other=0.0), rstd, gain * rstd, shift


@triton.jit
def before_relu(centred: tl.tensor, z: tl.tensor, at: tl.tensor, mask: tl.tensor, norm: tl.tuple) -> tl.tensor:
    """An explicit fma, so that backward finds the very signs that forward did."""
    values = tl.fma(centred, norm[2], tl.zeros_like(norm[2]) + norm[3])
    if z is not None:
        values += tl.load(z + at, mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def _absorb(state: tl.tuple, count: tl.tensor, mean: tl.tensor, square: tl.tensor) -> tl.tuple:
    """Chan's merge of counts, means and sums of squared deviations, lane by lane."""
    counts, means, squares = state
    change = tl.where(count > 0, mean - means, 0.0)
    step = tl.where(counts > 0, change * (count / (counts + count)), change)
    return counts + count, means + step, squares + tl.where(count > 0, square + step * (change * counts), 0.0)


@triton.jit
def _across_lanes(state: tl.tuple) -> tl.tuple:
    counts, means, squares = state
    count = tl.sum(counts, 1, keep_dims=True)
    divisor = tl.maximum(count, 1.0)
    # Measuring from one of the means keeps every digit when they dwarf their differences.
    origin = tl.where(count > 0, tl.max(tl.where(counts > 0, means, float("-inf")), 1, keep_dims=True), 0.0)
    distances = tl.where(counts > 0, means - origin, 0.0)
    shift = tl.sum(counts * distances, 1, keep_dims=True) / divisor
    distances -= shift
    return count, origin + shift, tl.sum(squares + counts * distances * distances, 1, keep_dims=True) / divisor


@triton.jit
def _move_towards(running: tl.tensor, new: tl.tensor, share: tl.tensor, mask: tl.tensor) -> None:
    tl.store(running, (1.0 - share) * tl.load(running, mask).to(tl.float32) + share * new, mask)


@Launcher
@triton.jit(do_not_specialize=["features", "pairs", "adjacent", "runs"])
def _batch_norm_pool(
    parts: tl.tensor,
    moments: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    momentum: tl.tensor,
    features: tl.tensor,
    pairs: tl.tensor,
    adjacent: tl.tensor,
    runs: tl.tensor,
    run: tl.tensor,
    last_run: tl.tensor,
    BAND: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`parts` is the partial moments of runs or, without `runs`, the `moments` of each rank."""
    await_previous(EARLY)
    feature = tl.program_id(0) * BAND + tl.arange(0, BAND)[:, None]
    present = feature < features
    zeros = tl.zeros((BAND, BLOCK), tl.float32)
    state = (zeros, zeros, zeros)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)[None, :]
        mask = present & (pair < pairs)
        if runs is None:
            row = parts + pair.to(tl.int64) * (2 * features + 1)
            count = zeros + tl.load(row + 2 * features, pair < pairs, other=0.0)
            mean = tl.load(row + feature, mask, other=0.0)
            square = count * tl.load(row + features + feature, mask, other=0.0)
        else:
            at = pair_at(parts, feature, pair, features, adjacent)
            count = tl.where(mask, tl.where(pair % runs == runs - 1, last_run, run), 0.0)
            mean, square = tl.load(at, mask, other=0.0), tl.load(at + 1, mask, other=0.0)
        state = _absorb(state, count, mean, square)
    total, centre, variance = _across_lanes(state)
    tl.store(moments + feature, centre, present)
    tl.store(moments + features + feature, variance, present)
    tl.store(moments + 2 * features + feature, total, feature == 0)
    if batches is not None and momentum is not None:
        tl.store(batches + feature, tl.load(batches + feature, feature == 0) + 1, feature == 0)
    if running_mean is not None:
        share = 1.0 / tl.load(batches).to(tl.float32) if momentum is None else momentum
        _move_towards(running_mean + feature, centre, share, present & (total > 1))
        _move_towards(running_var + feature, variance * (total / (total - 1)), share, present & (total > 1))


@Launcher
@triton.jit(do_not_specialize=["features", "inner", "period", *SIZES])
def _batch_norm_forward(
    x: tl.tensor,
    z: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    eps: tl.tensor,
    features: tl.tensor,
    inner: tl.tensor,
    period: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    run: tl.tensor,
    RELU: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # backwards, since what was read last is still in the L2 cache
    _, channel, _, walk = locate(program, channels, positions, span, run, CHANNELS_LAST, ALIGN, CHANNELS, POSITIONS)
    await_previous(EARLY)
    norm = load_norm(moments, weight, bias, eps, feature_of(channel, inner, period), walk[1], features)
    tiles = tl.cdiv(walk[2], POSITIONS)
    for i in tl.range(tiles, num_stages=STAGES):
        at, mask = tile_at(walk, (tiles - 1 - i) * POSITIONS)
        values = before_relu(tl.load(x + at, mask).to(tl.float32) - norm[0], z, at, mask, norm)
        if RELU:
            values = tl.where(values <= 0, 0.0, values)  # keeps a NaN
        tl.store(y + at, values, mask)


def _pool(parts: Tensor, running: tuple, features: int, pairs: int, runs: tuple) -> Tensor:
    batches, momentum = running[2:]
    if batches is not None and momentum is None:  # every program reads the count, so none may raise it
        batches.add_(1)
    moments = parts.new_empty(2 * features + 1)
    grid, constants = plans.plan_merge(features, pairs, parts.device)
    _batch_norm_pool(parts.device, grid, parts, moments, *running, features, pairs, *runs, **constants)
    return moments


@replayed
def measure(
    x: Tensor,
    axis: int,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
) -> Tensor:
    """The moments of the dense `x`. Updates the buffers that are given."""
    folding = plans.fold(x, axis)
    plan = plans.plan_sums(folding, x.device)
    (places, adjacent), (_, positions, _, run) = folding.partials_of_a_feature(plan), plan.sizes
    runs = (adjacent, plan.runs, float(run), float(positions - (plan.runs - 1) * run))
    running = (running_mean, running_var, batches, momentum)
    return _pool(partial_moments(x, plan), running, folding.features, places * adjacent, runs)


@replayed
def pool(
    rows: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
) -> Tensor:
    """The moments of a whole from those of its parts, one to a row. Updates the buffers that are given."""
    return _pool(rows, (running_mean, running_var, batches, momentum), rows.shape[1] // 2, rows.shape[0], (None,) * 4)


@replayed
def normalise(
    x: Tensor,
    z: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    axis: int,
    eps: float | None,
    relu: bool,
) -> Tensor:
    """`z` and the result are laid out like the dense `x`."""
    folding, y = plans.fold(x, axis), torch.empty_like(x)
    plan = plans.plan_outputs(folding, x.device)
    arguments = (x, z, moments, weight, bias, y, eps, folding.features, *folding.divisors(), *plan.sizes)
    _batch_norm_forward(x.device, plan.grid, *arguments, RELU=relu, **plan.constants)
    return y
