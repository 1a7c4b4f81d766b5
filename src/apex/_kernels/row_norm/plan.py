"""The launch settings of the row-norm kernels, by rule. `tiles` explains the terms."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from apex._kernels.launch.launcher import cache_bytes, cdiv, multiprocessors, next_power_of_2, shared_memory

NARROW = 256  # the widest row that `split_narrow_row` is for
HOLD_UP_TO = 8192  # beyond this width, backward reads the gain again for every row, to spare registers
REGISTERS = 65536  # of a multiprocessor

# Where wide rows are too few to fill the GPU, each is cut into stretches, with a program for each.
MOST_STRETCHES = tl.constexpr(128)
STRETCH = {"BLOCK": 4096, "num_warps": 8}


class Tiling(NamedTuple):
    """A program holds `rows` rows, each as `pieces` blocks, so that a width such as 3 x 4096 wastes no registers."""

    rows: int
    block: int
    pieces: int
    warps: int


class Schedule(NamedTuple):
    """A program holds `rows` x `pieces` x `block` elements. If that is not whole rows, their sums take a pass first."""

    rows: int
    block: int
    pieces: int
    warps: int
    stages: int
    programs_per_multiprocessor: int


def forward_tiling(interior: int, align: int, period: int) -> Tiling:
    """With 0 pieces, the row is too wide for registers."""
    most_warps = 16 if torch.version.hip else 32  # 1024 threads
    if interior > 32768:
        return Tiling(1, 16384, 0, most_warps)
    if align < 4 and interior <= NARROW:
        block, pieces = split_narrow_row(interior, 4)
        return Tiling((256 if pieces > 1 else 512) // block, block, pieces, 2)
    block, pieces = split_row(interior, 32 if interior <= 512 else 256)
    if pieces > 5 and interior <= 512:  # too many registers for the padding that is saved
        block, pieces = next_power_of_2(interior), 1
    if align < 4 and interior <= 1024:  # several rows share each scalar load of a gain
        return Tiling(min(max(2, (1024 if pieces == 1 else 256) // block), 256), block, pieces, 2)
    rows = 1 if period > 1 else max(1, (2048 if pieces == 1 else 1024) // block)
    warps = min(rows * block // 256, max(4, next_power_of_2(interior) // 1024), most_warps)
    return Tiling(min(rows, 256), block, pieces, max(1, warps if rows > 1 or interior > 1024 else min(warps, 2)))


def backward_schedule(interior: int, align: int, period: int, sums_per_column: int, element_bytes: int) -> Schedule:
    """`element_bytes` are read per element."""
    if align < 4 and interior <= NARROW:
        block, pieces = split_narrow_row(interior, 1)
        return Schedule((128 * align if pieces > 1 else 512) // block, block, pieces, 4, 1, 8)
    # A multiprocessor's registers hold a row and two running sums per column up to 12288, or one sum up to 16384.
    if interior > (12288 if sums_per_column > 1 else 16384):
        block, pieces, rows, warps = 2048, 1, 1, 4
    elif interior >= 2048 or period > 1:
        (block, pieces), rows = split_row(interior, 1024), 1
        warps = min(block // 256, 8 if interior <= 6144 else 16)
        if interior == 2048 or (period > 1 and interior <= 4096):  # edges are not prefetched, so they want company
            warps = min(block // 512, 4)
    else:
        (block, pieces), warps = split_row(interior, 32), 4
        if pieces > (5 if interior <= 512 or align < 4 else 1):  # too many registers for the padding that is saved
            block, pieces = next_power_of_2(interior), 1
        rows = min(max(1, (2048 if pieces == 1 else 128 * max(align, 4)) // block), 256)
    if align * element_bytes < 8:  # too narrow to prefetch, so only more programs can hide the latency
        return Schedule(rows, block, pieces, warps, 1, max(1, 12 // warps))
    # About 48 KiB in flight saturate a multiprocessor, and more programs only leave more shares to add.
    tile_bytes = rows * min(interior, block * pieces) * element_bytes
    # As many as the registers admit.
    most = (16 if align == 8 and period == 1 and pieces == 1 else 12 if rows * block * pieces <= 2048 else 8) // warps
    programs = max(1, min(round((24576 if period == 1 else 32768) / tile_bytes), most))
    return Schedule(rows, block, pieces, warps, max(3, min(1 + round(49152 / (programs * tile_bytes)), 4)), programs)


def wide_schedule(device: torch.device, rows: int, width: int, sums_per_column: int, centred: bool) -> Schedule | None:
    """For `wide_backward` on 16-bit rows, whose running sums take half the registers. None where it would be slower."""
    block, lanes = 8192, multiprocessors(device)
    bands = cdiv(width * max(sums_per_column, 1), REGISTERS // 2)
    is_cached = lanes * width * 4 <= bands * cache_bytes(device) // 2
    # Each band reads the whole row, and few rows do not repay a share of the sums from every multiprocessor.
    if width % 8 or bands > (1 if centred else 2) or rows * bands < 8 * lanes or not is_cached:
        return None
    return Schedule(1, block, cdiv(width, bands * block), 16, 4, 1)


def fused_forward(width: int) -> dict[str, Any]:
    """The constants of a forward kernel that does more than the norm. Its rows fit in registers, and have no edges."""
    align = math.gcd(width, 8)
    rows, block, pieces, warps = forward_tiling(width, align, 1)
    return {"ALIGN": align, "ROWS": rows, "BLOCK": block, "PIECES": pieces, "num_warps": warps}


def fused_schedule(width: int, held: int, element_bytes: int) -> Schedule:
    """For its backward, which has `held` values in registers for each element, not counting the gain."""
    schedule = backward_schedule(width, math.gcd(width, 8), 1, 1, element_bytes)
    rows, block, pieces, warps, stages, programs = schedule
    # A program that found no registers would wait for another to finish all its rows.
    resident = max(1, REGISTERS // ((held + 1) * rows * block * pieces + 64 * 32 * warps))
    if resident < programs:
        return schedule._replace(stages=stages + (stages == 3), programs_per_multiprocessor=resident)
    return schedule


def fused_backward(
    device: torch.device, rows: int, groups: int, width: int, held: int, element_bytes: int, gain_bytes: int
) -> tuple[int, dict[str, Any]]:
    """How many programs share the `rows` of each group, and their constants."""
    schedule = fused_schedule(width, held, element_bytes)
    resident = multiprocessors(device) * schedule.programs_per_multiprocessor
    holds_gain = (held + 1) * schedule.block * schedule.pieces <= 5 * HOLD_UP_TO
    return min(cdiv(rows, schedule.rows), max(1, resident // groups)), {
        "ALIGN": math.gcd(width, 8),
        "ROWS": schedule.rows,
        "BLOCK": schedule.block,
        "PIECES": schedule.pieces,
        "STAGES": stages_that_fit(schedule, element_bytes, 0 if holds_gain else gain_bytes, shared_memory(device)),
        "HOLD_GAIN": holds_gain,
        "num_warps": schedule.warps,
    }


def stages_that_fit(schedule: Schedule, element_bytes: int, gain_bytes: int, room: int) -> int:
    """Each stage but the first prefetches a tile into shared memory, with `gain_bytes` for gains that are not held."""
    stage = schedule.rows * (schedule.block * schedule.pieces * (element_bytes + gain_bytes) + 16)
    return min(schedule.stages, 1 + (room - 16384) // stage)


def alignment(width: int, element_bytes: int) -> tuple[int, int]:
    """(ALIGN, PERIOD). Rows keep their own alignment if it gives 8-byte accesses, or if a tile has several."""
    align = math.gcd(width, 8)
    if align * element_bytes >= 8 or not 520 <= width < 2**27:
        return align, 1
    return 8, 8 // align


def count_stretches(rows: int, width: int, device: torch.device) -> int:
    if rows >= multiprocessors(device):
        return 1
    blocks = cdiv(width, STRETCH["BLOCK"])
    return cdiv(blocks, cdiv(blocks, min(cdiv(8 * multiprocessors(device), rows), MOST_STRETCHES.value)))


def split_narrow_row(width: int, smallest_block: int) -> tuple[int, int]:
    """(block, pieces) for scalar accesses. Their cost is in sums across threads, so few threads share a row."""
    whole = next_power_of_2(width)
    is_five_eighths = 8 * width <= 5 * whole and whole // 8 >= max(4, 2 * smallest_block)
    block = whole // 8 if is_five_eighths else max(whole // 4, min(whole, smallest_block))
    return block, cdiv(width, block)


def split_row(width: int, smallest_block: int) -> tuple[int, int]:
    """(block, pieces) that cover `width` with the least padding, in at most 8 pieces."""
    whole = next_power_of_2(width)
    blocks = [whole] + [whole // parts for parts in (4, 8) if whole // parts >= smallest_block]
    block = min(blocks, key=lambda size: cdiv(width, size) * size)
    return block, cdiv(width, block)
