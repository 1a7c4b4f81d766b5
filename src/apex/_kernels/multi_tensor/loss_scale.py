"""The update of a dynamic loss scale, as one launch in place of ten."""

from typing import Any

import torch
import triton
import triton.language as tl

from apex._kernels.launch.launcher import Launcher


@Launcher
@triton.jit(do_not_specialize=["window", "restart"])
def _update_loss_scale(
    state: tl.tensor,
    flag: tl.tensor,
    mark: tl.tensor,
    factor: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    window: tl.tensor,
    restart: tl.tensor,
) -> None:
    bad = tl.load(flag) != 0
    scale = tl.load(state)
    clean = tl.where(bad, 0, tl.load(state + 1).to(tl.int32) + 1)
    grows = ~bad & tl.where(restart != 0, clean >= window, clean % window == 0)
    shrunk = tl.maximum(tl.div_rn(scale, tl.full((), factor, tl.float32)), lowest)
    tl.debug_barrier()  # every thread has read the state that one of them now overwrites
    tl.store(state, tl.where(bad, shrunk, tl.where(grows, tl.minimum(scale * factor, highest), scale)))
    tl.store(state + 1, tl.where(grows & (restart != 0), 0, clean).to(tl.float32))
    tl.store(mark, 1.0, bad)


def update(state: torch.Tensor, flag: torch.Tensor, mark: torch.Tensor, rule: tuple[Any, ...]) -> None:
    factor, lowest, highest, window, restart = rule
    arguments = (float(factor), float(lowest), float(highest), int(window), int(restart))
    _update_loss_scale(state.device, (1,), state, flag, mark, *arguments, num_warps=1)
