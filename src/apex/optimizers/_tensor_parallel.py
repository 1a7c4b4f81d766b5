"""Parameters that Megatron's tags mark as shards of a whole, and the ranks that hold the others."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex._mixed_precision.masters import Masters
from apex._ops.multi_tensor.shards import Splits
from apex.optimizers._batches import Rows


def tagged_one(p: Tensor, copy: Tensor | None) -> Any:
    """Whichever is marked as a shard, or None. If `p` is a master, the model's `copy` has the tags."""
    return next((each for each in (p, copy) if getattr(each, "tensor_model_parallel", False)), None)


def our_tensor_group() -> Any:
    """That of `apex.transformer`, or None."""
    state: Any = sys.modules.get("apex.transformer.parallel_state")  # which stands above the optimizers
    return state.get_tensor_model_parallel_group() if state and state.model_parallel_is_initialized() else None


def splits_of(all_rows: Sequence[Rows], masters: Masters | None, given_group: Any) -> Splits:
    """Which of the gradients are shards."""
    if (group := given_group or our_tensor_group()) is None or group.size() == 1:
        return {}
    params = [p for rows in all_rows for p in rows.params]
    copies = [None] * len(params) if masters is None else masters.models_of(params)
    positions = [position for position, pair in enumerate(zip(params, copies)) if tagged_one(*pair) is not None]
    return {group: positions} if positions else {}
