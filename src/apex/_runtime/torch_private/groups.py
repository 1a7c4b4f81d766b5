"""What process groups know and do not tell."""

import datetime
from collections.abc import Callable
from typing import Any

import torch


def collective_counter(group: Any) -> Callable[[], int]:
    """Reads a count that changes with every collective on `group`. It stays 0 for a backend that keeps none."""
    group = group or torch.distributed.group.WORLD
    try:
        group._get_sequence_number_for_group()
    except RuntimeError:
        return int
    return group._get_sequence_number_for_group


def timeout_of(group: Any) -> datetime.timedelta | None:
    """None for a backend that keeps none."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, RuntimeError):
        return None


def group_of_mesh(mesh: Any) -> Any:
    """One group with all its ranks."""
    if mesh.ndim == 1:
        return mesh.get_group()
    is_world = mesh.size() == torch.distributed.get_world_size()
    return torch.distributed.group.WORLD if is_world else mesh._flatten().get_group()


def group_named(name: str) -> Any:
    """An operator cannot take a process group, only its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
