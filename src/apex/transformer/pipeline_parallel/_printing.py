"""Printing from one rank."""

import sys

import torch

from apex._distributed.collectives import rank_and_world
from apex.transformer import parallel_state


def is_last_rank() -> bool:
    """Whether this is the highest global rank."""
    rank, world = rank_and_world()
    return rank == world - 1


def print_rank_0(message: object) -> None:
    """Print on global rank 0 only."""
    if rank_and_world()[0] == 0:
        print(message, flush=True)


def print_rank_last(message: object) -> None:
    """Print on the highest global rank only."""
    if is_last_rank():
        print(message, flush=True)


def report_memory(name: str) -> None:
    """Print the memory use of each rank of the first replica."""
    if parallel_state.get_rank_info()[0] == 0:
        readings = [f"{label}: {size / 2**20:.1f}" for label, size in _memory_use().items()]
        print(" | ".join([f"[Rank {rank_and_world()[0]}] {name} memory (MB)", *readings]), flush=True)


def _memory_use() -> dict[str, int]:
    if torch.cuda.is_available():
        return {
            "allocated": torch.cuda.memory_allocated(),
            "max allocated": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
            "max reserved": torch.cuda.max_memory_reserved(),
        }
    if sys.platform == "win32":
        return {}
    import resource

    return {
        "max resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    }
