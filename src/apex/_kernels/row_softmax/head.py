"""The passes around a head's products. `apex._ops.head.passes` has their twins, and says what each does."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import Launcher, cdiv, multiprocessors, next_power_of_2
from apex._kernels.row_softmax.tiles import exp
from apex._runtime.replay import replayed

MASKED = tl.constexpr(-1e30)  # stands for -inf where 0 times it must be 0


@Launcher
@triton.jit(do_not_specialize=["tokens", "classes", "ignored", "packs"])
def _head_survey(
    target: tl.tensor,
    class_weights: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    tally: tl.tensor,
    mass: tl.tensor,
    results: tl.tensor,
    tokens: tl.tensor,
    classes: tl.tensor,
    ignored: tl.tensor,
    packs: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    count, strays, weights = 0, tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        label = tl.load(target + token, token < tokens, other=0).to(tl.int64)
        counts = (token < tokens) & (label != ignored)
        is_class = counts & (label >= 0) & (label < classes)
        before = count + tl.cumsum(counts.to(tl.int32), 0) - counts.to(tl.int32)
        place = tl.where(packs != 0, tl.where(counts, before, tokens - 1 - (token - before)), token)
        tl.store(order + place, token, token < tokens)
        tl.store(places + token, tl.where(counts, place, -1), token < tokens)
        for kind in tl.static_range(3):
            tl.store(results + kind * tokens + token, 0.0, token < tokens)
        count += tl.sum(counts.to(tl.int32))
        strays += (counts & ~is_class).to(tl.int32)
        if class_weights is not None:
            weights += tl.load(class_weights + label, is_class, other=0.0)
    total = count * 1.0 if class_weights is None else tl.sum(weights)
    tl.store(tally, count)
    tl.store(tally + 1, (tl.sum(strays) == 0).to(tl.int32))
    tl.store(mass, total)
    tl.store(mass + 1, tl.where(count > 0, tl.div_rn(1.0, total), 0.0))


@triton.jit
def _shaped(raw: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tuple:
    """The logits after the scale and the cap, and the slope of the cap."""
    z, slope = raw.to(tl.float32), 1.0
    if scale is not None:
        z *= scale
    if cap is not None:
        u = z * (1.0 / cap)
        square = u * u
        series = u + u * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))  # where the other form cancels
        tanh = tl.where(square < 0.04, series, 1 - 2 / (exp(2 * u) + 1))
        z, slope = cap * tanh, 1 - tanh * tanh
    return z, slope


@triton.jit
def _columns(step: tl.tensor, PIECE: tl.constexpr, LANES: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """A lane is eight neighbours in one thread, so that statistics stay in their thread until a row ends."""
    return ((step * PIECES + PIECE) * LANES + tl.arange(0, LANES)[:, None]) * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def _measure(
    row: tl.tensor,
    class_weights: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    SPREAD: tl.constexpr,
    ENTROPY: tl.constexpr,
    LANES: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    """log Σ exp z, Σ weight·z and the entropy."""
    tops = tl.full((LANES, 1), MASKED, tl.float32)
    totals, spreads = tl.zeros((LANES, 1), tl.float32), tl.zeros((LANES, 1), tl.float32)
    moments = tl.zeros((LANES, 1), tl.float32)  # Σ exp(z − top)·(z − top)
    for step in range(tl.cdiv(pitch, 8 * LANES * PIECES)):
        values: tl.tuple = ()
        new_tops = tops
        for i in tl.static_range(PIECES):
            columns = _columns(step, i, LANES, PIECES)
            z = _shaped(tl.load(row + columns, columns < pitch), scale, cap)[0]
            if SPREAD:
                weighted = z if class_weights is None else z * tl.load(class_weights + columns, columns < width)
                spreads += tl.sum(tl.where(columns < width, weighted, 0.0), 1, keep_dims=True)
            values += (tl.where(columns < width, z, -math.inf),)
            new_tops = tl.maximum(new_tops, tl.max(values[i], 1, keep_dims=True))
        shrink = exp(tops - new_tops)
        moments = shrink * (moments + (tops - new_tops) * totals)
        totals, tops = totals * shrink, new_tops
        for i in tl.static_range(PIECES):
            powers = exp(values[i] - tops)
            totals += tl.sum(powers, 1, keep_dims=True)
            if ENTROPY:
                moments += tl.sum(powers * tl.maximum(values[i] - tops, MASKED), 1, keep_dims=True)
    top = tl.max(tops)
    shrink = exp(tops - top)
    total = tl.sum(totals * shrink)
    total = tl.where(total == 0, 1.0, total)  # every class of this shard is masked
    entropy = tl.log(total) - tl.sum(shrink * (moments + (tops - top) * totals)) / total if ENTROPY else 0.0
    return top + tl.log(total), tl.sum(spreads) if SPREAD else 0.0, entropy


@Launcher
@triton.jit(do_not_specialize=["rows", "tokens", "width", "first", "classes", "ignored"])
def _head_rows(
    logits: tl.tensor,
    order: tl.tensor,
    target: tl.tensor,
    class_weights: tl.tensor,
    weight_sum: tl.tensor,
    statistics: tl.tensor,
    results: tl.tensor,
    lift: tl.tensor,
    dlosses: tl.tensor,
    dentropies: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    first: tl.tensor,
    classes: tl.tensor,
    ignored: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    ENTROPY: tl.constexpr,
    GRADIENT: tl.constexpr,
    LANES: tl.constexpr,
    PIECES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Without `results` it writes the `statistics`; with both it reads them; with `results` alone it keeps them."""
    await_previous(EARLY)
    pitch = pitch // 8 * 8  # tells the compiler how wide an access may be
    own_weights = None if class_weights is None else class_weights + first
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row, token = logits + tl.cast(index, tl.int64) * pitch, tl.load(order + index)
        label = tl.load(target + token).to(tl.int64)
        counts, is_class = label != ignored, (label >= 0) & (label < classes)
        column = tl.where((label >= first) & (label < first + width), label - first, -1).to(tl.int32)
        if statistics is None or results is None:
            picked = _shaped(tl.load(row + column, column >= 0, other=0.0), scale, cap)[0]
            lse, spread, entropy = _measure(
                row, own_weights, width, pitch, scale, cap, smoothing is not None, ENTROPY, LANES, PIECES
            )
        else:
            lse, picked = tl.load(statistics + index), tl.load(statistics + rows + index)
            spread, entropy = tl.load(statistics + 2 * rows + index), tl.load(statistics + 3 * rows + index)
        if results is None:
            tl.store(statistics + index, lse)
            tl.store(statistics + rows + index, picked)
            tl.store(statistics + 2 * rows + index, spread)
            tl.store(statistics + 3 * rows + index, entropy)
        else:
            weight = 1.0 if class_weights is None else tl.load(class_weights + label, is_class, other=0.0)
            weight = tl.where(is_class, weight, math.nan)
            on_label = weight if smoothing is None else weight * (1 - smoothing)
            loss, on_softmax = on_label * (lse - picked), on_label
            if smoothing is not None:
                everything = classes * 1.0 if weight_sum is None else tl.load(weight_sum)
                loss += smoothing / classes * (everything * lse - spread)
                on_softmax += smoothing / classes * everything
            if z_loss is not None:
                tl.store(results + tokens + token, z_loss * weight * lse * lse, counts)
                loss += z_loss * weight * lse * lse
                on_softmax += 2 * z_loss * weight * lse
            tl.store(results + token, loss, counts)
            if ENTROPY:
                tl.store(results + 2 * tokens + token, entropy, counts)
            if GRADIENT:
                factor = (1.0 if lift is None else tl.load(lift)) * (1.0 if scale is None else scale)
                dloss = factor if dlosses is None else factor * tl.load(dlosses + token)
                dentropy = 0.0 if dentropies is None else factor * tl.load(dentropies + token)
                tl.debug_barrier()  # every thread has read the label's logit
                steps = tl.cdiv(pitch, 8 * LANES * PIECES)
                for step in range(steps):  # backwards: the end is still in the L2 cache
                    raws: tl.tuple = ()
                    for i in tl.static_range(PIECES):
                        columns = _columns(steps - 1 - step, i, LANES, PIECES)
                        raws += (tl.load(row + columns, columns < pitch, eviction_policy="evict_first"),)
                    for i in tl.static_range(PIECES):
                        columns = _columns(steps - 1 - step, i, LANES, PIECES)
                        z, slope = _shaped(raws[i], scale, cap)
                        rate = dloss * on_softmax
                        if dentropies is not None:
                            rate -= dentropy * (tl.maximum(z - lse, MASKED) + entropy)
                        dz = exp(z - lse) * rate - tl.where(columns == column, dloss * on_label, 0.0)
                        if smoothing is not None:
                            each = 1.0 if own_weights is None else tl.load(own_weights + columns, columns < width)
                            dz -= dloss * (smoothing / classes) * each
                        dz = tl.where(columns < tl.where(counts, width, 0), dz * slope, 0.0)
                        tl.store(row + columns, dz, columns < pitch, eviction_policy="evict_first")


@Launcher
@triton.jit(do_not_specialize=["rows", "width"])
def _head_rescale(
    source: tl.tensor,
    result: tl.tensor,
    places: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    IN_PLACE: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    factor = (1.0 if first is None else tl.load(first)) * (1.0 if second is None else tl.load(second))
    width = width // ALIGN * ALIGN
    bands = tl.cdiv(width, BLOCK)
    tiles = tl.cdiv(rows, ROWS) * bands
    if IN_PLACE:
        tiles = tl.where(factor == 1, 0, tiles)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row = tl.cast(tile // bands, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        columns = tile % bands * BLOCK + tl.arange(0, BLOCK)[None, :]
        place = row if places is None else tl.load(places + row, row < rows, other=-1).to(tl.int64)
        inside = (row < rows) & (columns < width)
        values = tl.load(source + place * width + columns, inside & (place >= 0), other=0.0).to(tl.float32)
        tl.store(result + row * width + columns, tl.where(place >= 0, values * factor, 0.0), inside)


@replayed
def survey(target: Any, class_weights: Any, results: torch.Tensor, classes: int, ignored: int, packs: bool) -> Any:
    tokens = target.shape[0]
    order, places, tally = [target.new_empty(size, dtype=torch.int32) for size in (tokens, tokens, 2)]
    mass = target.new_empty(2, dtype=torch.float32)
    memory = (target, class_weights, order, places, tally, mass, results)
    _head_survey(target.device, (1,), *memory, tokens, classes, ignored, int(packs), BLOCK=2048, num_warps=8)
    return order, places, tally, mass


def row_schedule(row_bytes: int, pitch: int) -> tuple[int, int, int]:
    """Warps, pieces, and programs for each multiprocessor: few enough that the L2 cache holds the rows in flight."""
    if pitch > 16384 and row_bytes <= 2**17:  # one program's reading then overlaps another's writing
        return 16, 2, 3
    warps = min(max(next_power_of_2(pitch) // 1024, 1), 16 if torch.version.hip else 32)
    return warps, 4 if pitch > 512 else 1, max(1, min(2**18 // row_bytes, 32 // warps))


def _launch_rows(logits: torch.Tensor, order: torch.Tensor, head: Any, *memory: Any, gradient: bool) -> None:
    (rows, pitch), formula = logits.shape, head.formula
    warps, pieces, programs = row_schedule(pitch * logits.element_size(), pitch)
    _head_rows(
        logits.device,
        (min(rows, programs * multiprocessors(logits.device)),),
        *(logits, order, head.target, head.class_weights, head.weight_sum, *memory),
        *(rows, head.target.shape[0], head.width, pitch, head.first, head.classes, formula.ignored),
        *(None if formula.scale == 1 else formula.scale, formula.cap or None),
        *(formula.smoothing or None, formula.z_loss or None),
        ENTROPY=formula.with_entropy,
        GRADIENT=gradient,
        LANES=warps * (64 if torch.version.hip else 32),
        PIECES=pieces,
        num_warps=warps,
    )


def measure(logits: torch.Tensor, order: torch.Tensor, head: Any) -> torch.Tensor:
    statistics = logits.new_empty((4, logits.shape[0]), dtype=torch.float32)
    _launch_rows(logits, order, head, statistics, None, None, None, None, gradient=False)
    return statistics


def finish(logits: torch.Tensor, order: torch.Tensor, head: Any, statistics: Any, results: Any, pull: Any) -> None:
    _launch_rows(logits, order, head, statistics, results, *(pull or (None,) * 3), gradient=pull is not None)


def rescale(source: torch.Tensor, result: torch.Tensor, places: Any, first: Any, second: Any) -> None:
    width = result.shape[-1]
    rows, block = result.numel() // width, min(width & -width if width % 256 == 0 else next_power_of_2(width), 2048)
    height = 4096 // block
    _head_rescale(
        result.device,
        (min(cdiv(rows, height) * cdiv(width, block), 8 * multiprocessors(result.device)),),
        *(source, result, places, first, second, rows, width),
        IN_PLACE=source.data_ptr() == result.data_ptr(),
        ALIGN=math.gcd(width, 8),
        ROWS=height,
        BLOCK=block,
        num_warps=8,
    )
