"""The process groups of tensor, pipeline and data parallelism, and this rank's place in them.

A getter raises AssertionError before initialization, and on a rank outside its group. A setter overrides its getter,
even without a process group, until it is given None.
"""

from __future__ import annotations

import logging

import torch
import torch.distributed as dist

from apex._distributed.agreement import check_agreement
from apex._distributed.collectives import has_process_group, takes
from apex.transformer._checks import positive
from apex.transformer._groups import State, make_groups
from apex.transformer._topology import Topology

_state = State()


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    pipeline_model_parallel_split_rank_: int | None = None,
    use_fp8_: bool = False,
    init_mpi_proc_group: bool = False,
    *,
    default_backend: str | None = None,
    p2p_backend: str | None = None,
) -> None:
    """Make the groups. Every rank must call this with the same arguments.

    With T, P and D the tensor, pipeline and data parallel sizes, global rank (p·D + d)·T + t has the indices t, p
    and d. `p2p_backend` is for the pipeline and embedding groups. A backend of None is the default group's.
    """
    if not has_process_group():
        raise AssertionError("there is no default process group. Call torch.distributed.init_process_group first.")
    if model_parallel_is_initialized():
        raise AssertionError("model parallelism is already initialized. Call destroy_model_parallel first.")
    world = dist.get_world_size()
    tensor = _capped("tensor_model_parallel_size_", tensor_model_parallel_size_, world)
    pipeline = _capped("pipeline_model_parallel_size_", pipeline_model_parallel_size_, world)
    topology = Topology(world, tensor, pipeline, pipeline_model_parallel_split_rank_)
    if (virtual_size := virtual_pipeline_model_parallel_size_) is not None:
        positive("virtual_pipeline_model_parallel_size_", virtual_size)
    for backend in (default_backend, p2p_backend, "mpi" if init_mpi_proc_group else None):
        if backend is not None and ":" not in backend and not dist.is_backend_available(backend):
            raise RuntimeError(f"the backend {backend!r} is not available in this build of PyTorch.")
    # Callers may choose their GPU only afterwards, and NCCL must not start on a wrong one.
    if takes(None, cpu := torch.device("cpu")) or dist.group.WORLD.bound_device_id:  # type: ignore[union-attr]
        sizes = {"the tensor size": tensor, "the pipeline size": pipeline, "the virtual size": virtual_size}
        check_agreement({**sizes, "the split rank": topology.split, "use_fp8_": bool(use_fp8_)}, None, cpu)

    memberships = make_groups(topology, use_fp8_, default_backend, p2p_backend)
    if init_mpi_proc_group:
        dist.new_group(backend="mpi")  # starts MPI, for libraries that call it themselves
    _state.memberships = memberships
    if virtual_size is not None:
        _state.virtual_size, _state.virtual_rank = virtual_size, 0
    if topology.split is not None:
        _state.split = topology.split


def destroy_model_parallel() -> None:
    """Forget the groups and everything that was set. Modules that hold a group can go on using it."""
    global _state
    _state = State()


def model_parallel_is_initialized() -> bool:
    """Whether the groups exist."""
    return bool(_state.memberships)


def is_unitialized() -> bool:
    """The opposite of `model_parallel_is_initialized`. NVIDIA Apex spells it so."""
    return not model_parallel_is_initialized()


def get_rank_info() -> tuple[int, int, int, int | None]:
    """The data, tensor, pipeline and virtual ranks, or zeros before initialization."""
    if is_unitialized():
        return 0, 0, 0, 0
    return _state.index("data"), _state.index("tensor"), _state.index("pipeline"), _state.virtual_rank


def _capped(name: str, size: int, world: int) -> int:
    if positive(name, size) > world:
        logging.getLogger(__name__).warning("%s is %d, and is reduced to the world size of %d.", name, size, world)
    return min(size, world)


# Groups.


def get_model_parallel_group() -> dist.ProcessGroup:
    """The ranks that hold one replica of the model between them."""
    return _state.membership("model").group


def get_tensor_model_parallel_group() -> dist.ProcessGroup:
    """The ranks that hold the shards of the same layers of one replica."""
    return _state.membership("tensor").group


def get_pipeline_model_parallel_group() -> dist.ProcessGroup:
    """The ranks that microbatches pass through, one for each stage."""
    return _state.membership("pipeline").group


def get_data_parallel_group() -> dist.ProcessGroup:
    """The ranks that hold the same part of the model, one for each replica."""
    return _state.membership("data").group


def get_amax_reduction_group() -> dist.ProcessGroup:
    """All ranks of this stage. It exists only with `use_fp8_`."""
    return _state.membership("amax reduction").group


def get_embedding_group() -> dist.ProcessGroup:
    """The first, the split and the last stage of this pipeline."""
    return _state.membership("embedding").group


def get_position_embedding_group() -> dist.ProcessGroup:
    """The first and the split stage of this pipeline."""
    return _state.membership("position embedding").group


def get_encoder_relative_position_embedding_group() -> dist.ProcessGroup:
    """The stages of this pipeline before the split. Without a split, the first."""
    return _state.membership("encoder relative position embedding").group


def get_decoder_relative_position_embedding_group() -> dist.ProcessGroup:
    """The stages of this pipeline from the split on. Without a split, the first."""
    return _state.membership("decoder relative position embedding").group


def is_rank_in_embedding_group(ignore_virtual: bool = False) -> bool:
    """Unless `ignore_virtual`, the two end ranks count only while they run the first or the last chunk."""
    if not _state.is_member("embedding"):
        return False
    member = _state.membership("embedding")
    if ignore_virtual or 0 < member.index < len(member.ranks) - 1:
        return True
    return is_pipeline_first_stage() or is_pipeline_last_stage()


def is_rank_in_position_embedding_group() -> bool:
    """Whether this is the first or the split stage."""
    return _state.is_member("position embedding")


def is_rank_in_encoder_relative_position_embedding_group() -> bool:
    """Whether this stage is before the split or, without one, the first."""
    return _state.is_member("encoder relative position embedding")


def is_rank_in_decoder_relative_position_embedding_group() -> bool:
    """Whether this stage is at or after the split or, without one, the first."""
    return _state.is_member("decoder relative position embedding")


# Sizes and indices.


def get_tensor_model_parallel_world_size() -> int:
    """The number of shards of a layer."""
    return _state.size("tensor")


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    """Override the number of shards."""
    _state.sizes["tensor"] = world_size


def get_tensor_model_parallel_rank() -> int:
    """The index of this rank's shard."""
    return _state.index("tensor")


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    """Override the index of this rank's shard."""
    _state.indices["tensor"] = rank


def get_pipeline_model_parallel_world_size() -> int:
    """The number of ranks in a pipeline."""
    return _state.size("pipeline")


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    """Override the number of ranks in a pipeline."""
    _state.sizes["pipeline"] = world_size


def get_pipeline_model_parallel_rank() -> int:
    """This rank's index in its pipeline."""
    return _state.index("pipeline")


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Override this rank's index in its pipeline."""
    _state.indices["pipeline"] = rank


def get_data_parallel_world_size() -> int:
    """The number of replicas."""
    return _state.size("data")


def get_data_parallel_rank() -> int:
    """The index of this rank's replica."""
    return _state.index("data")


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    """The number of chunks on each rank, or None without interleaving."""
    return _state.virtual_size


def set_virtual_pipeline_model_parallel_world_size(size: int | None) -> None:
    """Set the number of chunks on each rank."""
    _state.virtual_size = size


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    """The chunk that this rank is building or running, or None without interleaving."""
    return _state.virtual_rank


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Set the current chunk. `build_model` and the interleaved schedule do so themselves."""
    _state.virtual_rank = rank


def get_pipeline_model_parallel_split_rank() -> int | None:
    """The first stage of the decoder, or None."""
    return _state.split


def set_pipeline_model_parallel_split_rank(pipeline_model_parallel_split_rank: int | None) -> None:
    """Set the first stage of the decoder. The groups stay as they are."""
    _state.split = pipeline_model_parallel_split_rank


# Stages.


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    """Whether this is the pipeline's first rank and, unless `ignore_virtual`, its first chunk."""
    return _state.index("pipeline") == 0 and (ignore_virtual or _state.virtual_size is None or _state.virtual_rank == 0)


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    """Whether this is the pipeline's last rank and, unless `ignore_virtual`, its last chunk."""
    is_last_chunk = _state.virtual_size is None or _state.virtual_rank == _state.virtual_size - 1
    return _state.index("pipeline") == _state.size("pipeline") - 1 and (ignore_virtual or is_last_chunk)


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    """Whether stage `rank`, by default this one, runs the encoder."""
    if _state.size("pipeline") == 1 or _state.split is None:
        return True
    return (_state.index("pipeline") if rank is None else rank) < _state.split


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    """Whether stage `rank`, by default this one, runs the decoder."""
    return _state.size("pipeline") == 1 or _state.split is None or not is_pipeline_stage_before_split(rank)


def is_pipeline_stage_at_split() -> bool:
    """Whether this stage runs the encoder, and the next one the decoder."""
    stage = _state.index("pipeline")
    return is_pipeline_stage_before_split(stage) and is_pipeline_stage_after_split(stage + 1)


# Global ranks.


def get_tensor_model_parallel_src_rank() -> int:
    """The lowest global rank of the tensor group."""
    return _state.membership("tensor").ranks[0]


def get_data_parallel_src_rank() -> int:
    """The lowest global rank of the data group."""
    return _state.membership("data").ranks[0]


def get_pipeline_model_parallel_first_rank() -> int:
    """The global rank of this pipeline's first stage."""
    return _state.membership("pipeline").ranks[0]


def get_pipeline_model_parallel_last_rank() -> int:
    """The global rank of this pipeline's last stage."""
    return _state.membership("pipeline").ranks[_state.size("pipeline") - 1]


def get_pipeline_model_parallel_next_rank() -> int:
    """The global rank of the next stage. After the last comes the first."""
    return _state.membership("pipeline").ranks[(_state.index("pipeline") + 1) % _state.size("pipeline")]


def get_pipeline_model_parallel_prev_rank() -> int:
    """The global rank of the previous stage. Before the first comes the last."""
    return _state.membership("pipeline").ranks[(_state.index("pipeline") - 1) % _state.size("pipeline")]
