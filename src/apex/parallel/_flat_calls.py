"""Collectives over many tensors at once, called by hand."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._distributed.agreement import largest_on_any_rank
from apex._distributed.broadcast import broadcast_parameters
from apex._distributed.buckets import grouped
from apex._distributed.collectives import naming_lost_ranks, require_process_group
from apex._distributed.flat import flatten, unflatten


def split_by_type(tensors: Iterable[Tensor]) -> "collections.OrderedDict[str, list[Tensor]]":
    """The tensors, grouped by `tensor.type()` in order of first appearance."""
    groups = grouped(tensors, lambda tensor: tensor.type())
    return collections.OrderedDict((group[0].type(), group) for group in groups)


@naming_lost_ranks
@torch.no_grad()
def apply_flat_dist_call(
    bucket: Sequence[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run `call(flat, *extra_args)` on the tensors end to end, and copy the result back.

    If `call` is `torch.distributed.all_reduce`, the result is divided by the number of ranks.
    """
    if not bucket:
        return
    flat = flatten(bucket)
    if hasattr(work := call(flat, *(extra_args or ())), "wait"):
        work.wait()
    if dist.is_available() and call is dist.all_reduce:
        group = extra_args[1] if extra_args and len(extra_args) > 1 else None
        is_whole = not (flat.is_floating_point() or flat.is_complex())
        flat.div_(dist.get_world_size(group), rounding_mode="trunc" if is_whole else None)
    for tensor, result in zip(bucket, unflatten(flat, bucket)):
        if tensor.data_ptr() != result.data_ptr():
            tensor.data.copy_(result)


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """`apply_flat_dist_call` for each dtype and kind of device."""
    for bucket in split_by_type(tensors).values():
        apply_flat_dist_call(bucket, call, extra_args)


class Reducer:
    """Averages over all ranks when `reduce` is called: a module's gradients, or a list of tensors.

    A module also gets rank 0's parameters now.
    """

    def __init__(self, module_or_grads_list: Any) -> None:
        require_process_group("Reducer")
        self.module = module_or_grads_list if isinstance(module_or_grads_list, nn.Module) else None
        if self.module is None:
            self.grads = list(_tensors_in(module_or_grads_list))
        else:
            broadcast_parameters(self.module.parameters())

    def reduce(self) -> None:
        """A gradient that only other ranks have counts as zeros here."""
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
        elif params := list(self.module.parameters()):
            is_used = largest_on_any_rank([p.grad is not None for p in params], params[0].device, None)
            grads = []
            for p in (p for p, used in zip(params, is_used) if used):
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                grads.append(p.grad)
            flat_dist_call(grads, dist.all_reduce)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
