"""Batch norm: the backward pass. `_ops/batch_norm/passes.py` has the same functions in PyTorch.

With g the gradient before the ReLU, `sums` is one vector: each feature's Σ g, then its Σ g·(x − mean). Between the two
functions here, the ranks add up theirs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._kernels.channel_norm import batch_plan as plans
from apex._kernels.channel_norm.batch_forward import before_relu, feature_of, load_norm, load_spread
from apex._kernels.channel_norm.statistics import SIZES, channel_totals, locate, new_partials, store_partials, tile_at
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher
from apex._runtime.replay import replayed


@Launcher
@triton.jit(do_not_specialize=["features", "inner", "period", *SIZES])
def _batch_norm_backward(
    dy: tl.tensor,
    x: tl.tensor,
    z: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    partials: tl.tensor,
    dz: tl.tensor,
    dx: tl.tensor,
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
    """Writes whichever of `partials`, `dz` and `dx` are given. Without `sums`, dx takes the moments for constants."""
    program = tl.program_id(0)
    if sums is not None:  # backwards, since what was read last is still in the L2 cache
        program = tl.num_programs(0) - 1 - program
    _, channel, slots, walk = locate(program, channels, positions, span, run, CHANNELS_LAST, ALIGN, CHANNELS, POSITIONS)
    feature, present, tiles = feature_of(channel, inner, period), walk[1], tl.cdiv(walk[2], POSITIONS)
    await_previous(EARLY)
    norm = load_norm(moments, weight, bias, eps, feature, present, features)
    mean, rstd, scale, _ = norm
    if sums is not None:
        count = tl.load(moments + 2 * features)
        offset = tl.load(sums + feature, present, other=0.0) / count
        slope = tl.load(sums + features + feature, present, other=0.0) / count * rstd * rstd
    totals = tl.zeros((CHANNELS, POSITIONS), tl.float32)
    products = tl.zeros((CHANNELS, POSITIONS), tl.float32)
    for i in tl.range(tiles, num_stages=STAGES):
        at, mask = tile_at(walk, (i if sums is None else tiles - 1 - i) * POSITIONS)
        g = tl.load(dy + at, mask, other=0.0).to(tl.float32)
        centred = tl.load(x + at, mask, other=0.0).to(tl.float32) - mean
        if RELU:
            g = tl.where(before_relu(centred, z, at, mask, norm) <= 0, 0.0, g)
        if partials is not None:
            totals += g
            products += g * centred
        if dz is not None:
            tl.store(dz + at, g, mask)
        if sums is not None:
            g = g - offset - centred * slope
        if dx is not None:
            tl.store(dx + at, g * scale, mask)
    if partials is not None:
        store_partials(partials, slots, (tl.sum(totals, 1, keep_dims=True), tl.sum(products, 1, keep_dims=True)), walk)


@Launcher
@triton.jit(do_not_specialize=["features", "places", "adjacent"])
def _batch_norm_merge_sums(
    partials: tl.tensor,
    moments: tl.tensor,
    sums: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    eps: tl.tensor,
    features: tl.tensor,
    places: tl.tensor,
    adjacent: tl.tensor,
    BAND: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    feature = tl.program_id(0) * BAND + tl.arange(0, BAND)[:, None]
    present = feature < features
    total, product = channel_totals(partials, feature, places, features, adjacent, BLOCK)
    if sums is not None:
        tl.store(sums + feature, total, present)
        tl.store(sums + features + feature, product, present)
    if dweight is not None:
        tl.store(dweight + feature, product * load_spread(moments, eps, feature, present, features), present)
    if dbias is not None:
        tl.store(dbias + feature, total, present)


@replayed
def local_gradients(
    dy: Tensor,
    x: Tensor,
    z: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    axis: int,
    eps: float | None,
    relu: bool,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """Those that are `wanted` of: dx for constant moments, g, dweight, dbias and the sums."""
    folding, device = plans.fold(x, axis), x.device
    features, reduces = folding.features, any(wanted[2:])
    plan = (plans.plan_sums if reduces else plans.plan_outputs)(folding, device, inputs=2)
    dx, dz, dweight, dbias = (
        torch.empty_like(like) if is_wanted and like is not None else None
        for like, is_wanted in zip((x, x, weight, bias), wanted)
    )
    sums = moments.new_empty(2 * features) if wanted[4] else None
    partials = new_partials(x, plan) if reduces else None
    arguments = (
        dy,
        x,
        z,
        moments,
        weight,
        bias,
        None,
        partials,
        dz,
        dx,
        eps,
        features,
        *folding.divisors(),
        *plan.sizes,
    )
    _batch_norm_backward(device, plan.grid, *arguments, RELU=relu, **plan.constants)
    if reduces:
        places, adjacent = folding.partials_of_a_feature(plan)
        grid, constants = plans.plan_merge(features, places * adjacent, device)
        outputs = (sums, dweight, dbias)
        _batch_norm_merge_sums(device, grid, partials, moments, *outputs, eps, features, places, adjacent, **constants)
    return dx, dz, dweight, dbias, sums


@replayed
def input_gradient(
    dy: Tensor,
    x: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    sums: Tensor,
    axis: int,
    eps: float | None,
    relu: bool,
) -> Tensor:
    """dx for moments that depend on `x`. After an added z, `dy` must be g already."""
    folding, dx = plans.fold(x, axis), torch.empty_like(x)
    plan = plans.plan_outputs(folding, x.device, inputs=2)
    arguments = (dy, x, None, moments, weight, bias, sums, None, None, dx, eps, folding.features, *folding.divisors())
    _batch_norm_backward(x.device, plan.grid, *arguments, *plan.sizes, RELU=relu, **plan.constants)
    return dx
