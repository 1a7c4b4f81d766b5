"""The course of a `scale_loss` block."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from apex._ops.torch_private import gpus_in_use
from apex.amp._stash import Block, Stash
from apex.amp.scaler import LossScaler


@contextlib.contextmanager
def scaled_block(
    loss: Tensor,
    stashes: Sequence[Stash],
    scaler: LossScaler,
    name: Hashable,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss is a {type(loss).__name__}, but it must be a tensor.")
    is_idle = not any(stash.use_masters or stash.open_block for stash in stashes)
    if is_idle and not scaler.dynamic and scaler.loss_scale() == 1:
        with _backward_on_this_thread():
            yield loss.float()
        return
    # One scaler keeps to one device: that of the parameters, wherever the loss is computed.
    groups = (group for stash in stashes for group in stash.optimizer.param_groups)
    device = next((group["params"][0].device for group in groups if group["params"]), loss.device)
    block = Block(scaler, scaler._revision, scaler.current(device), name)
    scaled = loss.float() * (block.scale.to(loss.device) if isinstance(block.scale, Tensor) else block.scale)
    for stash in stashes:
        stash.begin(block)
    for stash in stashes:
        stash.depth += 1
    try:
        with _backward_on_this_thread():
            yield scaled
    finally:
        for stash in stashes:
            stash.depth -= 1
        if not delay_unscale:
            close_block(block, stashes, check=not delay_overflow_check)


def _backward_on_this_thread() -> contextlib.AbstractContextManager[None]:
    """Autograd gives each GPU a thread. With one GPU that gains nothing, and costs an eighth of a host-bound step."""
    if torch.compiler.is_compiling() or gpus_in_use() != 1:
        return contextlib.nullcontext()
    return torch.autograd.set_multithreading_enabled(False)


def close_block(block: Block, stashes: Sequence[Stash], check: bool = True) -> None:
    """Unscale the gradients and, with `check`, update the scaler and mark the optimizers."""
    scaler = block.scaler
    scaler.clear_overflow_state()
    try:
        for stash in stashes:
            if not stash.depth:  # or else a block around this one will
                stash.finish(scaler._overflow_buf)
    finally:
        if check and (overflow := scaler.advance()) is not None:
            for stash in stashes:
                stash.mark(block, overflow)
