"""Group norm with an optional SiLU: the forward pass.

A small group is one program's work, in one launch. Otherwise there are three: partial moments, their merge, the output.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from apex._kernels.channel_norm.statistics import (
    SIZES,
    Plan,
    Tiling,
    load_affine,
    locate,
    make_plan,
    merged_moments,
    partial_moments,
    run_moments,
    split_tiling,
    tile_at,
)
from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, next_power_of_2


class GroupPlan(NamedTuple):
    tiles: Plan
    whole: bool  # a program has all of one group
    merge_block: int


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(z * -1.4426950408889634))  # a third of the instructions of tl.sigmoid
    return root * root


@triton.jit
def load_group_pair(
    pairs: tl.tensor, sample: tl.tensor, channel: tl.tensor, present: tl.tensor, channels: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """For each channel, the two numbers that `pairs[sample, group]` holds for its group."""
    at = pairs + 2 * (sample * groups + channel // (channels // groups))
    return tl.load(at, present, other=0.0), tl.load(at + 1, present, other=0.0)


@Launcher
@triton.jit(do_not_specialize=["pairs", "positions", "run"])
def _group_norm_merge_moments(
    partials: tl.tensor,
    moments: tl.tensor,
    pairs: tl.tensor,
    positions: tl.tensor,
    run: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    group = tl.program_id(0).to(tl.int64)
    mean, variance = merged_moments(partials + 2 * group * pairs, pairs, positions, run, BLOCK)
    tl.store(moments + 2 * group, mean)
    tl.store(moments + 2 * group + 1, variance)


@Launcher
@triton.jit(do_not_specialize=["groups", *SIZES])
def _group_norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    moments: tl.tensor,
    y: tl.tensor,
    eps: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    run: tl.tensor,
    SILU: tl.constexpr,
    WHOLE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # backwards, since what was read last is still in the L2 cache
    sample, channel, _, walk = locate(
        program, channels, positions, span, run, CHANNELS_LAST, ALIGN, CHANNELS, POSITIONS
    )
    present, length = walk[1], walk[2]
    gain, shift = load_affine(weight, bias, channel, present)
    if WHOLE:
        means, squares = run_moments(x, walk, POSITIONS, STAGES)
        origin = tl.max(tl.where(present, means, float("-inf")))
        mean = origin + tl.sum(tl.where(present, means - origin, 0.0)) / span
        distance = tl.where(present, means - mean, 0.0)
        variance = tl.sum(squares / length + distance * distance) / span
        tl.store(moments + 2 * program.to(tl.int64), mean)
        tl.store(moments + 2 * program.to(tl.int64) + 1, variance)
    else:
        mean, variance = load_group_pair(moments, sample, channel, present, channels, groups)
    gain *= tl.rsqrt(variance + eps)
    for i in tl.range(tl.cdiv(length, POSITIONS), num_stages=STAGES):
        at, mask = tile_at(walk, i * POSITIONS)
        z = (tl.load(x + at, mask).to(tl.float32) - mean) * gain + shift
        if SILU:
            z *= sigmoid(z)
        tl.store(y + at, z, mask)


def whole_group_tiling(samples: int, groups: int, span: int, positions: int, channels_last: bool) -> Tiling | None:
    """The tiling for one program per group of `span` channels, or None where it is better to split the work."""
    size = span * positions
    if span > 512 or size > 2**16:
        return None
    # Channels last, a group is short pieces far apart: worth two launches less only while the input fits in the cache.
    if channels_last and positions > 16 and (span < 4 or size > 2**14 or samples * groups * size > 2**22):
        return None
    tile, warps = (256, 1) if size <= 1024 else (1024, 4) if size <= 4096 else (2048, 8)
    return Tiling(span, positions, max(1, tile // next_power_of_2(span)), warps, 1 if size <= 4096 else 4)


def plan_for(shape: torch.Size, groups: int, channels_last: bool, device: torch.device) -> GroupPlan:
    samples, channels, positions = shape[0], shape[1], shape[2:].numel()
    channels_last = channels_last or positions == 1
    whole = whole_group_tiling(samples, groups, channels // groups, positions, channels_last)
    tiling = whole or split_tiling(samples, channels, positions, channels_last, device)
    tiles = make_plan(samples, channels, positions, channels_last, tiling)
    return GroupPlan(tiles, whole is not None, 128 if channels // groups * tiles.runs <= 256 else 1024)


def forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    groups: int,
    channels_last: bool,
    eps: float,
    silu: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns y, laid out like the dense `x`, and each group's mean and variance as (samples, groups, 2)."""
    device, samples, (tiles, whole, block) = x.device, x.shape[0], plan_for(x.shape, groups, channels_last, x.device)
    moments = x.new_empty((samples, groups, 2), dtype=torch.float32)
    if not whole:
        channels, positions, _, run = tiles.sizes
        partials, pairs = partial_moments(x, tiles), channels // groups * tiles.runs
        _group_norm_merge_moments(device, (samples * groups,), partials, moments, pairs, positions, run, BLOCK=block)
    y = torch.empty_like(x)
    arguments = (x, weight, bias, moments, y, eps, groups, *tiles.sizes)
    _group_norm_forward(device, tiles.grid, *arguments, SILU=silu, WHOLE=whole, **tiles.constants)
    return y, moments
