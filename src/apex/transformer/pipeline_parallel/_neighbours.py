"""An exchange with the two neighbouring stages."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.point_to_point import Transfer
from apex.transformer import parallel_state
from apex.transformer._device import current_device

Shape = Sequence[int]

_connected: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class Exchange(NamedTuple):
    """A transfer under way, and the tensors that it fills."""

    transfer: Transfer
    activations: list[Tensor]
    gradients: list[Tensor]


def start_exchange(
    activations: Sequence[Tensor],
    gradients: Sequence[Tensor],
    activation_shapes: Sequence[Shape],
    gradient_shapes: Sequence[Shape],
    dtype: torch.dtype | None,
) -> Exchange:
    """Send `activations` to the next stage and `gradients` to the previous one, and receive those of these shapes.

    The ends wrap around. Activations always go first, since with two stages both neighbours are the same rank.
    """
    following = parallel_state.get_pipeline_model_parallel_next_rank()
    previous = parallel_state.get_pipeline_model_parallel_prev_rank()
    device, group = current_device(), parallel_state.get_pipeline_model_parallel_group()
    if group not in _connected:
        _connect(group, previous, following, device)
    sends = [(tensor, following) for tensor in activations] + [(tensor, previous) for tensor in gradients]
    sends = [(tensor.detach().to(device, dtype), peer) for tensor, peer in sends]
    expected = [(shape, previous) for shape in activation_shapes] + [(shape, following) for shape in gradient_shapes]
    receives = [
        (torch.empty(tuple(shape), dtype=dtype or torch.float32, device=device), peer) for shape, peer in expected
    ]
    transfer = Transfer(sends, receives, group)
    received = [tensor.requires_grad_(tensor.is_floating_point()) for tensor, _ in receives]
    return Exchange(transfer, received[: len(activation_shapes)], received[len(activation_shapes) :])


def _connect(group: dist.ProcessGroup, previous: int, following: int, device: torch.device) -> None:
    """NCCL connects two ranks at their first batch, and fails or hangs if one has both directions and the other not.

    It needs all stages at the group's first use anyway.
    """
    if f"{device.type}:nccl" in dist.get_backend_config(group):
        mine, *theirs = torch.zeros(3, 1, device=device)
        Transfer([(mine, following), (mine, previous)], list(zip(theirs, (previous, following))), group).wait()
    _connected.add(group)
