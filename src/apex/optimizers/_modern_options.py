"""The keyword-only options of FusedAdam and FusedLAMB, which become attributes of the same names."""

import operator
from typing import Any

from apex.optimizers._clipping import check_limit
from apex.optimizers._options import Group
from apex.optimizers._storage import chosen_storage


def take_options(optimizer: Any, defaults: Group, rounding_seed: int, clip_grad_norm: Any, **storage: Any) -> None:
    """Check and keep them, before the base class is constructed."""
    check_limit(clip_grad_norm)
    vars(optimizer).update(storage, clip_limit=clip_grad_norm)
    if clip_grad_norm is not None:
        optimizer._step_supports_amp_scaling = True
    if chosen_storage(optimizer).dithered:
        defaults["rounding_seed"] = operator.index(rounding_seed)
