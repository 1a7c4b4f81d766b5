"""The course of a `scale_loss` block."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from apex._mixed_precision.accumulation import Accumulator, Block, Team
from apex._mixed_precision.scaler import Scaler, scaled
from apex._runtime.torch_private import gpus_in_use


@contextlib.contextmanager
def scaled_block(
    loss: Tensor,
    members: Sequence[Accumulator],
    scaler: Scaler,
    name: Hashable,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss is a {type(loss).__name__}, but it must be a tensor.")
    if not (scaler.dynamic or any(m.use_masters or m.open_block for m in members)) and scaler.loss_scale() == 1:
        with _backward_on_this_thread():
            yield loss.float()
        return
    team = Team(members)
    # One scaler keeps to one device: that of the parameters, wherever the loss is computed.
    device = next(filter(None, [member.device for member in members]), loss.device)
    block = Block(scaler, scaler._revision, scaler.current(device), name)
    scaled_loss = scaled(loss, block.scale)
    team.open(block)
    for member in members:
        member.depth += 1
    try:
        with _backward_on_this_thread():
            yield scaled_loss
    finally:
        for member in members:
            member.depth -= 1
        if delay_unscale:
            team.leave()
        else:
            team.close(block, check=not delay_overflow_check)


def _backward_on_this_thread() -> contextlib.AbstractContextManager[None]:
    """Autograd gives each GPU a thread. With one GPU that gains nothing, and costs an eighth of a host-bound step."""
    if torch.compiler.is_compiling() or gpus_in_use() != 1:
        return contextlib.nullcontext()
    return torch.autograd.set_multithreading_enabled(False)
