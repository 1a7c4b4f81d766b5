"""The collectives and sends that a piece of code starts, whichever library starts them."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

KINDS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "alltoall": "all-to-all",
    "reduce_scatter": "reduce-scatter",
    "broadcast": "broadcast",
    "send": "send",
}


class Call(NamedTuple):
    kind: str
    size: int  # bytes of its largest tensor: the whole, where each rank has a part
    is_early: bool  # whether backward had gradients left to compute


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.is_early = [], True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and (kinds := [kind for name, kind in KINDS.items() if name in str(func)]):
            size = max(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            self.calls.append(Call(kinds[0], size, self.is_early))
        return func(*args, **kwargs or {})


def traffic_of(run, first_parameter=None):
    """`first_parameter` is the one whose gradient backward computes last."""
    recorder = _Recorder()
    hook = first_parameter is not None and first_parameter.register_hook(lambda _: setattr(recorder, "is_early", False))
    with recorder:
        run()
    if hook:
        hook.remove()
    return recorder.calls
