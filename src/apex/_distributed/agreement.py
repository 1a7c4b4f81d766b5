"""Compares small facts between ranks. Ranks that differ unawares would hang or add up the wrong numbers."""

import contextlib
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from apex._distributed.collectives import all_gather, all_reduce, device_for, wait_for
from apex._runtime.torch_private.checked import assert_on_device
from apex._runtime.upload import is_capturing, upload

_SHOWN = 200  # characters of a value
_SIDE_STREAMS: dict[torch.device, Any] = {}


def digest_of(value: object) -> int:
    """The same in every process, and small enough for a float32."""
    return zlib.crc32(repr(value).encode()) >> 8


def check_agreement(facts: Mapping[str, object], group: Any, device: torch.device) -> None:
    """Raise on all ranks unless each has the same values under these names. Collective, and the host waits."""
    size = dist.get_world_size(group)
    if size == 1 or is_capturing(device):
        return
    mine = torch.tensor(list(map(digest_of, facts.values())), device=device_for(group, device))
    everyone = mine.new_empty(size * len(facts))
    all_gather(everyone, mine, group)
    for (name, value), (first, *others) in zip(facts.items(), everyone.view(size, -1).t().tolist()):
        if differing := [rank for rank, digest in enumerate(others, 1) if digest != first]:
            shown = repr(value) if len(repr(value)) <= _SHOWN else f"{value!r:.{_SHOWN}}..."
            raise RuntimeError(
                f"the ranks disagree on {name}: rank {differing[0]} differs from rank 0. Here, on rank "
                f"{dist.get_rank(group)}, it is {shown}. Give every rank the same."
            )


def assert_agreement(name: str, value: object, group: Any, device: torch.device) -> None:
    """For what may change at any step. Collective. The host does not wait, so on a GPU this fails as an assertion."""
    if dist.get_world_size(group) > 1 and not is_capturing(device):
        digest = digest_of(value)
        all_reduce(extremes := upload([digest, -digest], device_for(group, device)), group, largest=True)
        assert_on_device(extremes.sum() == 0, f"the ranks disagree on {name}. Give every rank the same.")


def largest_on_any_rank(values: list[Any], device: torch.device, group: Any) -> list[Any]:
    """The elementwise maximum of (nested) lists of numbers. The host waits for earlier collectives, not for kernels.

    A CUDA graph replays one pattern of gradients, so while one is captured the ranks are taken to be alike.
    """
    if dist.get_world_size(group) == 1 or is_capturing(device):
        return values
    return _largest(values, device_for(group, device), group)


def _largest(values: list[Any], device: torch.device, group: Any) -> list[Any]:
    if device.type == "cuda" and device not in _SIDE_STREAMS:
        _SIDE_STREAMS[device] = torch.cuda.Stream(device)
    with torch.cuda.stream(_SIDE_STREAMS[device]) if device.type == "cuda" else contextlib.nullcontext():
        table = torch.tensor(values, dtype=torch.float32, device=device)
        wait_for(all_reduce(table, group, async_op=True, largest=True))
        return table.tolist()
