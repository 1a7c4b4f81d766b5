"""How batch norm's kernels see a dense tensor, and how they cut it up.

In memory the tensor is (outer, features, inner). Where `inner` is long, that is `statistics`' channels-first
form as it stands. Otherwise it is read as a matrix whose columns are that engine's channels, so that accesses are wide
whatever the sizes: a row is one sample or, if `inner` is 1, several. Column c belongs to feature c // inner % features.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from apex._kernels.channel_norm.statistics import Plan, Tiling, make_plan
from apex._kernels.launch.launcher import cdiv, multiprocessors, next_power_of_2

MOST_TILES = 1024  # in a run; more would lose digits in its sums


class Folding(NamedTuple):
    samples: int
    channels: int
    positions: int
    channels_last: bool
    features: int
    inner: int  # neighbouring channels that belong to one feature
    element_size: int

    @property
    def repeats(self) -> int:
        """How often the features come round in a row."""
        return self.channels // (self.features * self.inner)

    @property
    def is_narrow(self) -> bool:
        """Whether odd sizes rule out wide accesses."""
        return (self.channels if self.channels_last else self.positions) % 4 != 0

    def divisors(self) -> tuple[int | None, int | None]:
        """What `feature_of` takes."""
        return self.inner if self.inner > 1 else None, self.features if self.repeats > 1 else None

    def partials_of_a_feature(self, plan: Plan) -> tuple[int, int]:
        """In how many places its partial results lie, and how many lie side by side in each."""
        return self.samples * self.repeats, self.inner * plan.runs


def fold(x: torch.Tensor, axis: int) -> Folding:
    features, size = x.shape[axis], x.numel()
    inner = 1 if size == 0 else size if features == 1 else x.stride(axis)
    outer = size // (features * inner)
    if inner == 1:
        width = 64 if features < 512 else 16  # whole tiles, or at least whole sectors
        rows = math.gcd(outer, width // math.gcd(features, width))
        return Folding(1, rows * features, outer // rows, True, features, 1, x.element_size())
    if is_better_as_columns(outer, features, inner):
        return Folding(1, features * inner, outer, True, features, inner, x.element_size())
    return Folding(outer, features, inner, False, features, 1, x.element_size())


def is_better_as_columns(outer: int, features: int, inner: int) -> bool:
    """Each column costs a pair of partial results, and each piece of `inner` elements a reduction across lanes."""
    gains_width = inner % 8 != 0 and features * inner % 8 == 0
    return inner < min(8 * outer, 512) or (gains_width and outer >= 16 and inner < 2**14)


def plan_sums(folding: Folding, device: torch.device, inputs: int = 1) -> Plan:
    """Few programs with long runs, since each ends in a reduction and leaves partial results.

    `inputs` is 2 in backward, where fewer programs keep as many bytes in flight.
    """
    return cut(folding, device, MOST_TILES, 4 - inputs if is_worth_retracing(folding, device) else 4)


def plan_outputs(folding: Folding, device: torch.device, inputs: int = 1) -> Plan:
    """Retracing the runs of the sums finds the most in the L2 cache. Otherwise short runs stream faster."""
    return plan_sums(folding, device, inputs) if is_worth_retracing(folding, device) else cut(folding, device, 3, 4)


def is_worth_retracing(folding: Folding, device: torch.device) -> bool:
    """Elsewhere the programs of the sums sweep memory in order, or the cache holds too little of the tensor."""
    is_rows = folding.channels_last and folding.inner == 1 and not folding.is_narrow
    return is_rows and math.prod(folding[:3]) * folding.element_size <= 3 * _cache_size(device)


def cut(folding: Folding, device: torch.device, most_tiles: int, per_multiprocessor: int) -> Plan:
    """Runs of equal length, for programs that all fit on the device at once, or else for several rounds of them."""
    samples, channels, positions, channels_last = folding[:4]
    # Narrow accesses each hold an address in registers, and are not fetched ahead.
    tile = 1024 if folding.is_narrow else 4096 // folding.element_size
    at_once = multiprocessors(device) * per_multiprocessor * (2 if folding.is_narrow else 1)
    span = span_for(folding, tile, at_once)
    tiles, pieces = max(cdiv(positions, tile // span), 1), samples * cdiv(channels, span)
    runs = min(at_once // pieces, tiles // 2) if pieces <= at_once else min(cdiv(4 * at_once, pieces), tiles // 16)
    run = cdiv(tiles, max(runs, cdiv(tiles, most_tiles))) * (tile // span)
    return make_plan(samples, channels, positions, channels_last, Tiling(span, run, tile // span, warps=4, stages=4))


def span_for(folding: Folding, tile: int, at_once: int) -> int:
    _, channels, positions, channels_last = folding[:4]
    if not channels_last:
        along = tile if positions >= 4 * tile else 256 if positions >= 256 else 32
        return min(tile // along, channels & -channels if channels < 32 else tile)
    span = min(next_power_of_2(channels), 64)
    while span < 1024 and channels > span * at_once and positions * span < 16 * tile:  # few rows: widen the program
        span *= 2
    return max(span, 128) if channels > 128 * at_once else span  # rows far apart are best read in long pieces


def plan_merge(features: int, pairs: int, device: torch.device) -> tuple[tuple[int], dict[str, Any]]:
    """Grid and constants of a kernel that merges `pairs` partial results of each feature, BAND x BLOCK at a time."""
    if pairs <= 256:
        band, block, warps = (32, 8, 4) if pairs <= 16 else (4, 128, 4)
    else:
        band, block, warps = (1, 256, 4) if features > 2 * multiprocessors(device) else (1, 1024, 8)
    return (cdiv(features, band),), {"BAND": band, "BLOCK": block, "num_warps": warps}


@functools.cache
def _cache_size(device: torch.device) -> int:
    """The interpreter gets a small one, so that small tests take both ways."""
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 8192
