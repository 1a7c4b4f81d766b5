"""What differs between builds and releases of `torch.distributed`."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world() -> tuple[int, int]:
    """A process without a group counts as the only rank."""
    return (dist.get_rank(), dist.get_world_size()) if has_process_group() else (0, 1)


def require_process_group(user: str) -> None:
    if not dist.is_available():
        raise RuntimeError(f"{user} needs torch.distributed, which this PyTorch was built without.")
    if not dist.is_initialized():
        raise RuntimeError(f"{user} needs a process group. Call torch.distributed.init_process_group first.")


def all_gather(whole: Tensor, part: Tensor, group: Any, async_op: bool = False) -> Any:
    """PyTorch 2.13 renamed this function and the next, and warns about the old names."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(whole, part, group=group, async_op=async_op)


def reduce_scatter(part: Tensor, whole: Tensor, group: Any, async_op: bool = False) -> Any:
    reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return reduce(part, whole, group=group, async_op=async_op)
