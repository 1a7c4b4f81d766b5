"""Per-channel sums over the positions of a dense (samples, channels, positions) tensor, channels first or last.

A program takes some channels of one sample over one run of positions, a tile at a time, and leaves a pair of partial
results per channel in `partials[sample, channel, run]`. A norm merges the pairs that it needs in a fixed order, so
results repeat bit for bit. The pairs of neighbouring channels are adjacent, which makes a group of channels a slice.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors, next_power_of_2

# Every kernel that calls `locate` takes these, and none is compiled again when they change.
SIZES = ["channels", "positions", "span", "run"]


class Tiling(NamedTuple):
    """A program takes `span` channels over `run` positions, in tiles of `next_power_of_2(span)` x `tile_positions`."""

    span: int
    run: int
    tile_positions: int
    warps: int
    stages: int


class Plan(NamedTuple):
    """How to launch a kernel that calls `locate`."""

    grid: tuple[int]
    runs: int
    pairs: int  # of partial results
    sizes: tuple[int, int, int, int]
    constants: dict[str, Any]


@triton.jit
def locate(
    program: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    run: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> tl.tuple:
    """A program's sample, its channels, their slots in the partials, and the walk that `tile_at` follows."""
    # `// ALIGN * ALIGN` tells the compiler how wide an access may be.
    if CHANNELS_LAST:
        channels, span = channels // ALIGN * ALIGN, span // ALIGN * ALIGN
    else:
        positions, run = positions // ALIGN * ALIGN, run // ALIGN * ALIGN
    bands, runs = tl.cdiv(channels, span), ((positions - 1) // run + 1).to(tl.int32)
    part, sample = program // bands % runs, (program // bands // runs).to(tl.int64)
    lanes = tl.arange(0, CHANNELS)[:, None]
    channel = program % bands * span + lanes
    present = (lanes < span) & (channel < channels)
    first = part.to(tl.int64) * run
    length = tl.minimum(positions - first, run).to(tl.int32)
    steps = tl.arange(0, POSITIONS)[None, :]
    if CHANNELS_LAST:
        stride = channels.to(tl.int64)
        starts = (sample * positions + first) * channels + channel
    else:
        stride = 1
        starts = (sample * channels + channel) * positions + first
    slots = 2 * ((sample * channels + channel) * runs + part)
    return sample, channel, slots, (starts, present, length, steps, stride)


@triton.jit
def tile_at(walk: tl.tuple, first: tl.tensor) -> tl.tuple:
    """Offsets and mask of the tile that begins at position `first` of the run."""
    starts, present, length, steps, stride = walk
    return starts + steps * stride + first * stride, present & (steps < length - first)


@triton.jit
def load_affine(weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, present: tl.tensor) -> tl.tuple:
    gain = 1.0 if weight is None else tl.load(weight + channel, present, other=0.0).to(tl.float32)
    shift = 0.0 if bias is None else tl.load(bias + channel, present, other=0.0).to(tl.float32)
    return gain, shift


@triton.jit
def run_moments(x: tl.tensor, walk: tl.tuple, POSITIONS: tl.constexpr, STAGES: tl.constexpr) -> tl.tuple:
    """Each channel's mean over the run, and its sum of squared deviations. Zeros for absent channels."""
    starts, present, length, steps, _ = walk
    # Measuring from the first element keeps every digit when the mean dwarfs the spread.
    origin = tl.load(x + starts, present, other=0.0).to(tl.float32)
    means = tl.zeros((starts.shape[0], POSITIONS), tl.float32)
    squares = tl.zeros((starts.shape[0], POSITIONS), tl.float32)
    for i in tl.range(tl.cdiv(length, POSITIONS), num_stages=STAGES):  # Welford's update, lane by lane
        at, mask = tile_at(walk, i * POSITIONS)
        values = tl.load(x + at, mask).to(tl.float32) - origin
        change = tl.where(mask, values - means, 0.0)
        share = 1.0 / (i + 1)
        means += change * share
        squares += change * (1.0 - share) * change
    counts = tl.cdiv(length - steps, POSITIONS).to(tl.float32)
    mean = tl.sum(counts * means, 1, keep_dims=True) / length
    return origin + mean, tl.sum(squares + counts * (means - mean) * (means - mean), 1, keep_dims=True)


@triton.jit
def store_partials(partials: tl.tensor, slots: tl.tensor, pair: tl.tuple, walk: tl.tuple) -> None:
    tl.store(partials + slots, pair[0], walk[1])
    tl.store(partials + slots + 1, pair[1], walk[1])


@triton.jit
def merged_moments(
    partials: tl.tensor, pairs: tl.tensor, positions: tl.tensor, run: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """The mean and biased variance of the whole channels that `pairs` adjacent partial moments cover."""
    runs = ((positions - 1) // run + 1).to(tl.int32)
    last = (positions - (runs - 1).to(tl.int64) * run).to(tl.float32)
    count = (pairs // runs).to(tl.float32) * positions
    origin = tl.load(partials)
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        counts = tl.where(pair % runs == runs - 1, last, run.to(tl.float32))
        totals += counts * (tl.load(partials + 2 * pair, pair < pairs, other=origin) - origin)
    mean = origin + tl.sum(totals) / count
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        counts = tl.where(pair % runs == runs - 1, last, run.to(tl.float32))
        distance = tl.load(partials + 2 * pair, pair < pairs, other=mean) - mean
        totals += tl.load(partials + 2 * pair + 1, pair < pairs, other=0.0) + counts * distance * distance
    return mean, tl.sum(totals) / count


@triton.jit
def pair_at(
    partials: tl.tensor, channel: tl.tensor, pair: tl.tensor, channels: tl.tensor, runs: tl.tensor
) -> tl.tensor:
    """Where a channel has its partial result number `pair`, counting over all samples and runs."""
    return partials + 2 * (((pair // runs).to(tl.int64) * channels + channel) * runs + pair % runs)


@triton.jit
def channel_totals(
    partials: tl.tensor,
    channel: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    runs: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Both partial sums of each of a column of channels, added over all samples and runs."""
    firsts = tl.zeros((channel.shape[0], BLOCK), tl.float32)
    seconds = tl.zeros((channel.shape[0], BLOCK), tl.float32)
    for first in range(0, samples * runs, BLOCK):
        pair = first + tl.arange(0, BLOCK)[None, :]
        at = pair_at(partials, channel, pair, channels, runs)
        mask = (channel < channels) & (pair < samples * runs)
        firsts += tl.load(at, mask, other=0.0)
        seconds += tl.load(at + 1, mask, other=0.0)
    return tl.sum(firsts, 1, keep_dims=True), tl.sum(seconds, 1, keep_dims=True)


@Launcher
@triton.jit(do_not_specialize=SIZES)
def _channel_moments(
    x: tl.tensor,
    partials: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    span: tl.tensor,
    run: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    _, _, slots, walk = locate(
        tl.program_id(0), channels, positions, span, run, CHANNELS_LAST, ALIGN, CHANNELS, POSITIONS
    )
    store_partials(partials, slots, run_moments(x, walk, POSITIONS, STAGES), walk)


def split_tiling(
    samples: int,
    channels: int,
    positions: int,
    channels_last: bool,
    device: torch.device,
    tile: int = 2048,
    warps: int = 4,
    stages: int = 4,
    programs_per_multiprocessor: int = 16,
) -> Tiling:
    """Cuts the positions into enough runs to fill the device."""
    if channels_last:
        span = min(next_power_of_2(channels), 128 if channels % 128 == 0 else 64)
    else:
        span = 1 if positions >= 4 * tile else tile // 256 if positions >= 256 else tile // 32
    if (channels if channels_last else positions) % 4:
        warps *= 2  # narrow accesses each hold an address in registers
    tile_positions = tile // span
    wanted = cdiv(multiprocessors(device) * programs_per_multiprocessor, samples * cdiv(channels, span))
    tiles = min(max(positions // (wanted * tile_positions), 4), 1024)  # fewer waste the set-up; more lose digits
    return Tiling(span, tiles * tile_positions, tile_positions, warps, stages)


def make_plan(samples: int, channels: int, positions: int, channels_last: bool, tiling: Tiling) -> Plan:
    span, run = tiling.span, tiling.run
    runs = cdiv(positions, run)
    constants = {
        "CHANNELS_LAST": channels_last,
        "ALIGN": math.gcd(channels, span, 8) if channels_last else math.gcd(positions, run, 8),
        "CHANNELS": next_power_of_2(span),
        "POSITIONS": tiling.tile_positions,
        "STAGES": tiling.stages,
        "num_warps": tiling.warps,
    }
    grid = (samples * runs * cdiv(channels, span),)
    return Plan(grid, runs, samples * channels * runs, (channels, positions, span, run), constants)


def new_partials(x: torch.Tensor, plan: Plan) -> torch.Tensor:
    return x.new_empty(2 * plan.pairs, dtype=torch.float32)


def partial_moments(x: torch.Tensor, plan: Plan) -> torch.Tensor:
    """What `run_moments` gives, for every sample, channel and run."""
    partials = new_partials(x, plan)
    _channel_moments(x.device, plan.grid, x, partials, *plan.sizes, **plan.constants)
    return partials
