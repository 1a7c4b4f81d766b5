"""The process-wide state of amp."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from apex._distributed.collectives import has_process_group


class AmpState:
    """What the last `initialize` set, and the switches that callers assign before it."""

    # These three are absent until `initialize` or `init` sets them, which callers test with `hasattr`.
    opt_properties: Any
    loss_scalers: list[Any]
    handle: Any

    def __init__(self) -> None:
        self.verbosity = 1
        self.hard_override = False  # turns the errors about overrides and 16-bit models into printed warnings
        self.allow_incoming_model_not_fp32 = False
        self.early_checkpoint: dict[str, Any] | None = None  # loaded before there were any scalers


_amp_state = AmpState()


def maybe_print(msg: str, rank0: bool = False) -> None:
    """Print, unless `verbosity` is 0; with `rank0`, only on the first rank."""
    is_other_rank = rank0 and has_process_group() and dist.get_rank() != 0
    if _amp_state.verbosity > 0 and not is_other_rank:
        print(msg)


def refuse(problem: str) -> None:
    if not _amp_state.hard_override:
        raise RuntimeError(problem)
    maybe_print(f"Warning: {problem}")


def master_params(optimizer: Any) -> Iterator[torch.Tensor]:
    """The parameters that `optimizer` updates: the float32 masters, where there are any. Clip these."""
    if (stash := getattr(optimizer, "_amp_stash", None)) is not None:
        stash.adopt()
        stash.masters.follow_model()
    for group in optimizer.param_groups:
        yield from group["params"]
