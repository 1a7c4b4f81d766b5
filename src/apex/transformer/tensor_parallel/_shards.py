"""The attributes that say how a tensor is sharded, and the first values of a shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._checks import share_of
from apex.transformer.tensor_parallel.random import get_cuda_rng_tracker

InitMethod = Callable[[Tensor], Any]

DEFAULT_TAGS = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}


def param_is_not_tensor_parallel_duplicate(param: Tensor) -> bool:
    """Whether this rank counts `param` in a sum over the model: it is a shard, or this is rank 0 of the group."""
    return bool(getattr(param, "tensor_model_parallel", False)) or parallel_state.get_tensor_model_parallel_rank() == 0


def set_tensor_model_parallel_attributes(tensor: Tensor, is_parallel: bool, dim: int, stride: int) -> None:
    """Tag `tensor` as a shard, or not, along `dim`. It must have no such tag yet."""
    for name in DEFAULT_TAGS:
        if hasattr(tensor, name):
            raise AssertionError(f"the tensor already has {name}={getattr(tensor, name)}.")
    for name, value in zip(DEFAULT_TAGS, (is_parallel, dim, stride)):
        setattr(tensor, name, value)


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    """Give `tensor` the tags that it lacks, as those of a tensor that is not sharded."""
    for name, default in DEFAULT_TAGS.items():
        setattr(tensor, name, getattr(tensor, name, default))


def copy_tensor_model_parallel_attributes(destination_tensor: Tensor, source_tensor: Tensor) -> None:
    """Copy the tags that the source has, as to a master weight."""
    for name in DEFAULT_TAGS:
        if hasattr(source_tensor, name):
            setattr(destination_tensor, name, getattr(source_tensor, name))


@torch.no_grad()
def _initialize_affine_weight_gpu(weight: Tensor, init_method: InitMethod, partition_dim: int, stride: int = 1) -> None:
    """Tag the shard `weight`, and run `init_method` on it with this rank's own random numbers."""
    with get_cuda_rng_tracker().fork():
        set_tensor_model_parallel_attributes(weight, True, partition_dim, stride)
        init_method(weight)


@torch.no_grad()
def _initialize_affine_weight_cpu(
    weight: Tensor,
    output_size: int,
    input_size: int,
    per_partition_size: int,
    partition_dim: int,
    init_method: InitMethod,
    stride: int = 1,
    return_master_weight: bool = False,
    *,
    params_dtype: torch.dtype = torch.float32,
) -> Tensor | None:
    """Tag the shard `weight`, and fill it from a whole matrix, so that its values do not depend on the topology.

    The matrix is cut into `stride` sections, and the shard joins this rank's piece of each.
    """
    size, rank = parallel_state.get_tensor_model_parallel_world_size(), parallel_state.get_tensor_model_parallel_rank()
    piece = share_of("the size of a shard", per_partition_size, stride, "stride")
    whole_shape = list(weight.shape)
    whole_shape[partition_dim] *= size
    if whole_shape != [output_size, input_size] or weight.shape[partition_dim] != per_partition_size:
        raise AssertionError(
            f"weight has shape {tuple(weight.shape)}, which is not one of {size} shards of {per_partition_size} "
            f"along dimension {partition_dim} of a ({output_size}, {input_size}) matrix."
        )
    set_tensor_model_parallel_attributes(weight, True, partition_dim, stride)
    whole = torch.empty(whole_shape, dtype=torch.float32, device="cpu")
    init_method(whole)
    whole, dim = whole.to(params_dtype), partition_dim % 2
    weight.copy_(whole.unflatten(dim, (stride, size, piece)).select(dim + 1, rank).flatten(dim, dim + 1))
    return whole if return_master_weight else None
