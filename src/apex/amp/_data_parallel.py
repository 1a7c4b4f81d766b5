"""Lets a model be cast inside torch's DistributedDataParallel, as mmengine and Lightning have it done.

Its reducer is tied to each parameter's dtype. After a cast it would see no gradient, and the ranks would drift apart.
"""

import gc
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from apex._distributed.collectives import has_process_group


def rebuild_reducers(recast: Sequence[Tensor]) -> None:
    """Renew the reducer of every wrapper of these parameters. A module does not know its wrapper, so search."""
    if not (recast and has_process_group()):
        return
    changed = set(recast)
    for candidate in gc.get_objects():
        is_live_wrapper = issubclass(type(candidate), DistributedDataParallel) and "reducer" in vars(candidate)
        if is_live_wrapper and not changed.isdisjoint(candidate.parameters()):
            _rebuild(candidate)


def _rebuild(wrapper: Any) -> None:
    before = dict(vars(wrapper))
    DistributedDataParallel.__setstate__(wrapper, before)  # as after unpickling, but with its own process group
    vars(wrapper).update(before | vars(wrapper), _comm_hooks=[])
    for hook, state in before["_comm_hooks"]:
        wrapper.register_comm_hook(state, hook)
