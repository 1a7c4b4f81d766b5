"""The course of a `scale_loss` block."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from apex._mixed_precision.accumulation import Accumulator, Block, Team
from apex._mixed_precision.scaler import Scaler, scaled
from apex._runtime.backward_thread import backward_on_this_thread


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
        with backward_on_this_thread():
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
        with backward_on_this_thread():
            yield scaled_loss
    finally:
        for member in members:
            member.depth -= 1
        if delay_unscale:
            team.leave()
        else:
            team.close(block, check=not delay_overflow_check)
