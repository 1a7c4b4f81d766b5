"""The launch settings of the rotary kernels, by rule, and the strides that they are given. `tiles` has the terms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._kernels.launch.launcher import cdiv, multiprocessors, next_power_of_2, shared_memory

MOST_WARPS = 8  # with more, a thread could not have the registers that the norm's backward needs


class Budget(NamedTuple):
    """A tile has at most `pieces` pieces. Its program has `warps` warps, or more if the heads need them."""

    pieces: int
    warps: int


ROTATION = Budget(6, 4)
NORM_FORWARD = Budget(6, 4)
NORM_BACKWARD = Budget(3, 2)  # a piece takes twice the registers there
RESIDENT_WARPS = 8  # of the norm's backward, on a multiprocessor
STAGES = 3  # of its loop. Each but the first prefetches a tile into shared memory


class Plan(NamedTuple):
    tiles: int
    sizes: tuple[int | None, ...]  # the batch, the length, and the strides of the tables, the inputs and the outputs
    constants: dict[str, Any]


def plan(
    budget: Budget,
    tables: Sequence[Tensor],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    heads_dim: int,
    interleaved: bool,
) -> Plan:
    """`inputs` and `outputs` alternate between q's and k's, and k's may be None."""
    q, k = inputs[:2]
    batch, length, width = q.shape[0], q.shape[3 - heads_dim], q.shape[3]
    counts = q.shape[heads_dim], 0 if k is None else k.shape[heads_dim]
    block = max(2, next_power_of_2(width) // 2)
    warp_elements = 32 * 16 // min(x.element_size() for x in inputs if x is not None)
    heads, bands = _heads_and_bands(counts, budget.pieces, MOST_WARPS * warp_elements // block)
    rows = max(heads, budget.warps * warp_elements // block)

    dims = (0, 3 - heads_dim, heads_dim)
    views: list[Any] = [(_table_strides(table, heads_dim), [table.stride(-1)]) for table in tables]
    views += [([None] * 3, [None]) if x is None else (_strides(x, dims), [x.stride(3)]) for x in inputs]
    views += [([None] * 3 if y is None else _strides(y, dims), []) for y in outputs]
    align = math.gcd(8, *[stride or 0 for outer, _ in views for stride in outer])
    strides = [stride for outer, last in views for stride in (*[each and each // align for each in outer], *last)]
    constants = {
        "Q_HEADS": counts[0],
        "K_HEADS": counts[1],
        "WIDTH": width,
        "TURNED": tables[0].shape[-1],
        "INTERLEAVED": interleaved,
        "ALIGN": align,
        "ROWS": rows,
        "HEADS": heads,
        "BANDS": bands,
        "BLOCK": block,
        "num_warps": min(cdiv(rows * block, warp_elements), MOST_WARPS),
    }
    return Plan(cdiv(length, rows // heads) * batch * bands, (batch, length, *strides), constants)


def programs_and_stages(plan: Plan, tables: Sequence[Tensor], inputs: Sequence[Any]) -> tuple[int, int]:
    """Of the norm's backward: as many as fit in shared memory, so that all programs run at once."""
    constants, device = plan.constants, inputs[0].device
    pieces = [cdiv(constants[count], constants["HEADS"] * constants["BANDS"]) for count in ("Q_HEADS", "K_HEADS")]
    lane_bytes = sum(table.element_size() for table in tables)
    lane_bytes += sum(pieces[i % 2] * x.element_size() for i, x in enumerate(inputs) if x is not None)
    tile_bytes = constants["ROWS"] * 2 * constants["BLOCK"] * lane_bytes
    room = shared_memory(device) - 8192  # for the sums across warps
    stages = min(STAGES, 1 + room // tile_bytes)
    resident = min(RESIDENT_WARPS // constants["num_warps"], room // max(1, (stages - 1) * tile_bytes))
    return min(plan.tiles, multiprocessors(device) * max(1, resident)), stages


def unspecialised(*tensors: str) -> list[str]:
    """The names of a kernel's sizes and strides. Only a stride by feature is worth compiling for, when it is 1."""
    strides = [f"{name}_{dim}" for name in ("cos", "sin", *tensors) for dim in ("sample", "position")]
    return ["batch", "length", *strides, *[f"{name}_head" for name in tensors]]


def empty_in_order(like: Tensor, order: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty_permuted`, by a call that `replayed` repeats more quickly."""
    strides = [math.prod(like.shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(4)]
    return like.new_empty_strided(like.shape, strides, dtype=dtype)


def dense(weight: Tensor | None) -> Tensor | None:
    return weight if weight is None or weight.is_contiguous() else weight.contiguous()


def _heads_and_bands(counts: Sequence[int], most_pieces: int, most_heads: int) -> tuple[int, int]:
    """The fewest heads in a piece, which waste the least on padding, and then the fewest bands."""
    heads = bands = 1
    while sum(cdiv(count, heads * bands) for count in counts) > most_pieces:
        heads, bands = (2 * heads, 1) if heads < most_heads else (heads, bands + 1)
    return heads, bands


def _strides(x: Tensor, dims: Sequence[int]) -> list[Any]:
    return [x.stride(dim) if x.shape[dim] > 1 else 0 for dim in dims]


def _table_strides(table: Tensor, heads_dim: int) -> list[Any]:
    if table.dim() == 2:
        return [0, *_strides(table, (0,))]
    return _strides(table, (0, 1 if table.dim() == 3 else 3 - heads_dim))
