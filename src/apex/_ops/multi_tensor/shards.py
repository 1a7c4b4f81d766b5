"""Tensors of which each rank holds a part: DTensors, and the sharded optimizers' fragments."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.collectives import all_reduce, device_for
from apex._ops.multi_tensor.rule import Columns
from apex._runtime.upload import upload

# For each process group over which tensors are split: their positions in the lists.
Splits = dict[Any, Sequence[int]]


def dtensor_type() -> Any:
    """The class, or a tuple of none while nobody has paid the second that its import takes."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def local_part(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself. Many operators have no rule for DTensors."""
    return tensor.detach().to_local() if isinstance(tensor, dtensor_type()) else tensor.detach()


def local_shards(columns: Columns) -> tuple[Columns, Splits] | None:
    """The lists with each DTensor replaced by this rank's shard, or None if they hold no DTensor."""
    kind = dtensor_type()
    lists = [column for column in columns if column is not None]
    if not kind or not any(isinstance(tensor, kind) for column in lists for tensor in column):
        return None
    placements = [[getattr(tensor, "placements", None) for tensor in column] for column in lists]
    if placements.count(placements[0]) != len(lists):
        position, row = next((i, row) for i, row in enumerate(zip(*placements)) if len(set(row)) > 1)
        raise RuntimeError(f"the tensors at position {position} are placed differently: {row}.")
    alike: dict[Any, list[int]] = {}
    for position, (tensor, placed) in enumerate(zip(lists[0], placements[0])):
        if placed is not None:
            alike.setdefault((tensor.device_mesh, placed), []).append(position)
    splits: dict[Any, Any] = {}
    for (mesh, placed), positions in alike.items():
        for dimension, placement in enumerate(placed):
            if placement.is_partial():
                raise RuntimeError(f"the tensor at position {positions[0]} is a partial sum. Redistribute it first.")
            if not placement.is_replicate():
                splits.setdefault(mesh.get_group(dimension), []).extend(positions)
    with torch.no_grad():
        return [column and [t.to_local() if isinstance(t, kind) else t for t in column] for column in columns], splits


def gradients_of(params: Sequence[Tensor]) -> list[Any]:
    """Each `.grad`. One that tensor parallelism has left as a partial sum is first placed as its parameter is."""
    grads = [p.grad for p in params]
    if (kind := dtensor_type()) and dist.is_initialized() and kind in set(map(type, grads)):
        for index, (p, grad) in enumerate(zip(params, grads)):
            if isinstance(grad, kind) and isinstance(p, kind) and grad.placements != p.placements:
                grads[index] = p.grad = grad.redistribute(placements=p.placements)
    return grads


def offset_of_shard(tensor: Any) -> int:
    """How many elements of a DTensor the ranks before this one hold. 0 for other tensors."""
    offset, shape = 0, list(tensor.shape)
    for dimension, placement in enumerate(getattr(tensor, "placements", ())):
        if (axis := getattr(placement, "dim", None)) is not None:
            shape[axis] = -(-shape[axis] // tensor.device_mesh.size(dimension))
            offset += tensor.device_mesh.get_local_rank(dimension) * torch.Size(shape).numel()
    return offset


def measures_of_wholes(each: Tensor, measure: str, splits: Splits) -> Tensor:
    """From the measures of this rank's parts, (measured, tensors), those of the whole tensors."""
    bits = torch.int32 if each.dtype == torch.float32 else torch.int64
    # As integers, magnitudes keep their order and NaN is the largest. A maximum of floats might drop it.
    values = each.square() if measure == "norm" else each.abs().view(bits)
    for group, positions in splits.items():
        reduced = values.to(device_for(group, each.device), copy=True)
        all_reduce(reduced, group, largest=measure != "norm")
        if len(positions) == values.shape[1]:
            values = reduced.to(each.device)
        else:
            chosen = upload(positions, each.device)
            values.index_copy_(1, chosen, reduced.to(each.device).index_select(1, chosen))
    return values.sqrt() if measure == "norm" else values.view(each.dtype)


def share_flag(flag: Tensor, splits: Splits) -> None:
    """Set `flag` if it is set on any rank that holds a part."""
    for group in splits:
        reduced = (flag != 0).to(device_for(group, flag.device), torch.int32)
        all_reduce(reduced, group, largest=True)
        flag.masked_fill_(reduced.to(flag.device) != 0, 1)
