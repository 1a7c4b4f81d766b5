"""Group norm with an optional SiLU: the backward pass.

With dz the gradient before the activation, everything follows from each channel's Σ dz and Σ dz·x̂. Added over samples
they are dbias and dweight. Weighted and averaged over a group they are the offset and the slope in
dx = rstd·(dz·weight − offset − x̂·slope).
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from apex._kernels.channel_norm.group_forward import load_group_pair, plan_for, sigmoid
from apex._kernels.channel_norm.statistics import (
    SIZES,
    channel_totals,
    load_affine,
    locate,
    new_partials,
    store_partials,
    tile_at,
)
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv


@triton.jit
def _load_norm(
    weight: tl.tensor,
    bias: tl.tensor,
    moments: tl.tensor,
    eps: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    present: tl.tensor,
    channels: tl.tensor,
    groups: tl.tensor,
) -> tl.tuple:
    """Per channel: mean, rstd, scale and shift, where z = (x − mean)·scale + shift."""
    gain, shift = load_affine(weight, bias, channel, present)
    mean, variance = load_group_pair(moments, sample, channel, present, channels, groups)
    rstd = tl.where(present, tl.rsqrt(variance + eps), 0.0)
    return mean, rstd, gain * rstd, shift


@triton.jit
def _load_tile(
    dy: tl.tensor, x: tl.tensor, at: tl.tensor, mask: tl.tensor, norm: tl.tuple, SILU: tl.constexpr
) -> tl.tuple:
    """dz, which is zero where masked, and x − mean."""
    mean, _, scale, shift = norm
    dz = tl.load(dy + at, mask, other=0.0).to(tl.float32)
    centred = tl.load(x + at, mask, other=0.0).to(tl.float32) - mean
    if SILU:
        z = centred * scale + shift
        gate = sigmoid(z)
        dz *= gate * (1.0 + z * (1.0 - gate))
    return dz, centred


@triton.jit
def _run_sums(
    dy: tl.tensor,
    x: tl.tensor,
    walk: tl.tuple,
    norm: tl.tuple,
    SILU: tl.constexpr,
    POSITIONS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Each channel's Σ dz and Σ dz·x̂ over the run."""
    totals = tl.zeros((walk[0].shape[0], POSITIONS), tl.float32)
    products = tl.zeros((walk[0].shape[0], POSITIONS), tl.float32)
    for i in tl.range(tl.cdiv(walk[2], POSITIONS), num_stages=STAGES):
        at, mask = tile_at(walk, i * POSITIONS)
        dz, centred = _load_tile(dy, x, at, mask, norm, SILU)
        totals += dz
        products += dz * centred
    return tl.sum(totals, 1, keep_dims=True), tl.sum(products, 1, keep_dims=True) * norm[1]


@Launcher
@triton.jit(do_not_specialize=["groups", *SIZES])
def _group_norm_backward(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    moments: tl.tensor,
    partials: tl.tensor,
    lines: tl.tensor,
    dx: tl.tensor,
    eps: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    run: tl.tensor,
    SILU: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes whichever of `partials` and `dx` is given. For dx it needs `lines`, or else a whole group."""
    await_previous(EARLY)
    program = tl.program_id(0)
    if lines is not None:  # backwards, since what was read last is still in the L2 cache
        program = tl.num_programs(0) - 1 - program
    sample, channel, slots, walk = locate(
        program, channels, positions, span, run, CHANNELS_LAST, ALIGN, CHANNELS, POSITIONS
    )
    present, length = walk[1], walk[2]
    norm = _load_norm(weight, bias, moments, eps, sample, channel, present, channels, groups)
    rstd, scale = norm[1], norm[2]
    if lines is None:
        sums = _run_sums(dy, x, walk, norm, SILU, POSITIONS, STAGES)
        if partials is not None:
            store_partials(partials, slots, sums, walk)
    if dx is not None:
        if lines is None:
            offset = tl.sum(sums[0] * scale) / (span * length)
            slope = tl.sum(sums[1] * scale) / (span * length) * rstd
        else:
            offset, slope = load_group_pair(lines, sample, channel, present, channels, groups)
            offset, slope = offset * rstd, slope * rstd * rstd
        for i in tl.range(tl.cdiv(length, POSITIONS), num_stages=STAGES):
            at, mask = tile_at(walk, i * POSITIONS)
            dz, centred = _load_tile(dy, x, at, mask, norm, SILU)
            tl.store(dx + at, dz * scale - offset - centred * slope, mask)


@Launcher
@triton.jit(do_not_specialize=["bands", "samples", "groups", "channels", "positions", "runs"])
def _group_norm_merge_sums(
    partials: tl.tensor,
    weight: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    lines: tl.tensor,
    bands: tl.tensor,
    samples: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    runs: tl.tensor,
    BAND: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The first `bands` programs each take BAND channels of the parameters; the others one group's offset and slope."""
    await_previous(EARLY)
    program = tl.program_id(0)
    if program < bands:
        channel = program * BAND + tl.arange(0, BAND)[:, None]
        total, product = channel_totals(partials, channel, samples, channels, runs, 256)
        if dweight is not None:
            tl.store(dweight + channel, product, channel < channels)
        if dbias is not None:
            tl.store(dbias + channel, total, channel < channels)
    elif lines is not None:
        group, span = program - bands, channels // groups
        pairs = span * runs
        totals = tl.zeros((BLOCK,), tl.float32)
        products = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, pairs, BLOCK):
            pair = first + tl.arange(0, BLOCK)
            gain, _ = load_affine(weight, None, group % groups * span + pair // runs, pair < pairs)
            at = partials + 2 * (group.to(tl.int64) * pairs + pair)
            totals += gain * tl.load(at, pair < pairs, other=0.0)
            products += gain * tl.load(at + 1, pair < pairs, other=0.0)
        count = span.to(tl.float32) * positions
        tl.store(lines + 2 * group.to(tl.int64), tl.sum(totals) / count)
        tl.store(lines + 2 * group.to(tl.int64) + 1, tl.sum(products) / count)


def backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    moments: torch.Tensor,
    groups: int,
    channels_last: bool,
    eps: float,
    silu: bool,
    wanted: Sequence[bool],
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """Those of dx, dweight and dbias that are `wanted`. `dy` is laid out like `x`."""
    device, samples, (tiles, whole, block) = x.device, x.shape[0], plan_for(x.shape, groups, channels_last, x.device)
    channels, positions = tiles.sizes[:2]
    dx = torch.empty_like(x) if wanted[0] else None
    dweight = torch.empty_like(weight) if weight is not None and wanted[1] else None
    dbias = torch.empty_like(bias) if bias is not None and wanted[2] else None
    lines = torch.empty_like(moments) if wanted[0] and not whole else None
    bands = cdiv(channels, 4) if wanted[1] or wanted[2] else 0
    merges = bands + (0 if lines is None else samples * groups)
    partials = new_partials(x, tiles) if merges else None

    inputs, sizes = (dy, x, weight, bias, moments), (eps, groups, *tiles.sizes)
    outputs = (partials, None, dx if whole else None)
    _group_norm_backward(device, tiles.grid, *inputs, *outputs, *sizes, SILU=silu, **tiles.constants)
    arguments = (partials, weight, dweight, dbias, lines, bands, samples, groups, channels, positions, tiles.runs)
    _group_norm_merge_sums(device, (merges,), *arguments, BAND=4, BLOCK=block)
    if lines is not None:
        _group_norm_backward(device, tiles.grid, *inputs, None, lines, dx, *sizes, SILU=silu, **tiles.constants)
    return dx, dweight, dbias
