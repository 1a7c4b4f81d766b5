"""The calls of `torch.distributed`, alike in all its builds and releases, and with errors that name a lost rank."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from apex._runtime.torch_private.groups import timeout_of

Call = TypeVar("Call", bound=Callable[..., Any])

_NO_ANSWER = re.compile(r"connection (closed|reset)|broken pipe|timed out|remote process exited", re.IGNORECASE)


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


def new_group(ranks: list[int], backend: str | None = None) -> Any:
    """With the default group's timeout. PyTorch would give it 10 or 30 minutes, whatever that is."""
    return dist.new_group(ranks, timeout_of(dist.group.WORLD), backend)


def takes(group: Any, device: torch.device) -> bool:
    return f"{device.type}:" in dist.get_backend_config(group)


def device_for(group: Any, device: torch.device) -> torch.device:
    """Where values from `device` can be sent over `group`: there, or else on the GPU that this rank has chosen."""
    if takes(group, device):
        return device
    group = group or dist.group.WORLD
    return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())


def naming_lost_ranks(call: Call) -> Call:
    """The back ends speak only of sockets."""

    @functools.wraps(call)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except RuntimeError as error:
            if not _NO_ANSWER.search(str(error)):
                raise
            raise type(error)(
                f"rank {rank_and_world()[0]} has no answer from another rank, which has died, has left early or is "
                "waiting in a different call. Look for that rank's own error, and check that all ranks run as many "
                f"steps and backward passes. The back end says: {error}"
            ) from error

    return explained  # type: ignore[return-value]


@naming_lost_ranks
def wait_for(work: Any) -> None:
    work.wait()


@naming_lost_ranks
def all_reduce(tensor: Tensor, group: Any, async_op: bool = False, largest: bool = False) -> Any:
    return dist.all_reduce(tensor, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, group, async_op)


@naming_lost_ranks
def all_gather(whole: Tensor, part: Tensor, group: Any, async_op: bool = False) -> Any:
    """PyTorch 2.13 renamed this function and the next, and warns about the old names."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(whole, part, group=group, async_op=async_op)


@naming_lost_ranks
def reduce_scatter(part: Tensor, whole: Tensor, group: Any, async_op: bool = False) -> Any:
    reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return reduce(part, whole, group=group, async_op=async_op)
