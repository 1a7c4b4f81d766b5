"""An exchange with the two neighbouring stages."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex._distributed.point_to_point import Transfer
from apex.transformer import parallel_state
from apex.transformer._device import current_device

Shape = Sequence[int]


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
    device = current_device()
    sends = [(tensor, following) for tensor in activations] + [(tensor, previous) for tensor in gradients]
    sends = [(tensor.detach().to(device, dtype), peer) for tensor, peer in sends]
    expected = [(shape, previous) for shape in activation_shapes] + [(shape, following) for shape in gradient_shapes]
    receives = [
        (torch.empty(tuple(shape), dtype=dtype or torch.float32, device=device), peer) for shape, peer in expected
    ]
    transfer = Transfer(sends, receives, parallel_state.get_pipeline_model_parallel_group())
    received = [tensor.requires_grad_(tensor.is_floating_point()) for tensor, _ in receives]
    return Exchange(transfer, received[: len(activation_shapes)], received[len(activation_shapes) :])
