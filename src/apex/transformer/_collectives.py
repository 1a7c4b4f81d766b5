"""Collectives over the tensor group, without autograd. None of them writes to its input unless its name says so."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.collectives import all_gather, all_reduce, reduce_scatter, wait_for
from apex.transformer import parallel_state
from apex.transformer._checks import share_of


class Pending(NamedTuple):
    """A tensor that a collective may still be filling."""

    tensor: Tensor
    work: Any = None

    def get(self) -> Tensor:
        if self.work is not None:
            wait_for(self.work)
        return self.tensor


def tensor_group() -> dist.ProcessGroup:
    """The group, which must be as large as a setter may have said."""
    group, size = (
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_tensor_model_parallel_world_size(),
    )
    if group.size() != size:
        raise RuntimeError(f"the tensor parallel size is set to {size}, but the tensor group has {group.size()} ranks.")
    return group


def piece_length(x: Tensor, dim: int) -> int:
    size = parallel_state.get_tensor_model_parallel_world_size()
    return share_of(f"dimension {dim} of a tensor of shape {tuple(x.shape)}", x.size(dim), size)


def own_piece(x: Tensor, dim: int) -> Tensor:
    """A view of this rank's piece."""
    length = piece_length(x, dim)
    return x.narrow(dim, parallel_state.get_tensor_model_parallel_rank() * length, length)


def sum_in_place(x: Tensor, overlap: bool = False) -> Pending:
    return Pending(x, all_reduce(x, tensor_group(), overlap))


def summed(x: Tensor) -> Tensor:
    return sum_in_place(x.clone(memory_format=torch.contiguous_format)).get()


def gather_rows(x: Tensor, overlap: bool = False) -> Pending:
    """The group's tensors, joined along dimension 0."""
    group = tensor_group()
    whole = x.new_empty((group.size() * x.size(0), *x.shape[1:]))
    return Pending(whole, all_gather(whole, x.contiguous(), group, overlap))


def gather_columns(x: Tensor) -> Tensor:
    """The group's tensors, joined along the last dimension."""
    return torch.cat(gather_rows(x[None]).get().unbind(), -1)


def sum_and_split_rows(x: Tensor, overlap: bool = False) -> Pending:
    piece = x.new_empty((piece_length(x, 0), *x.shape[1:]))
    return Pending(piece, reduce_scatter(piece, x.contiguous(), tensor_group(), overlap))
