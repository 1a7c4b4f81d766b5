"""Checks on DistributedFusedAdam's checkpoints, which are whole and so fit any number of ranks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex.contrib.optimizers._sharded.adam_state import NAMES
from apex.optimizers._checkpoint import check_state_shape
from apex.optimizers._options import Group

FORMAT = 2  # NVIDIA Apex's number for the same layout


def check_format(saved: Any) -> None:
    is_dict = isinstance(saved, dict)
    if saved is None or (
        is_dict and (saved.get("format") == 1 or "gathered_states" in saved or "buckets" in saved.get("state", ()))
    ):
        raise ValueError(
            "this checkpoint has format 1, which holds NVIDIA Apex's internal objects and cannot be read. "
            "Load it with NVIDIA Apex, and save it again with state_dict(state_dict_format=2)."
        )
    if is_dict and saved.get("format", FORMAT) != FORMAT:
        raise ValueError(f"the checkpoint has format {saved['format']!r}, but only format {FORMAT} can be read.")
    if not is_dict or "param_groups" not in saved or "step" not in saved.get("state", ()):
        raise ValueError('this is not a checkpoint of DistributedFusedAdam: it lacks "param_groups" or state["step"].')


def states_by_parameter(saved: dict[str, Any], groups: Sequence[Group]) -> dict[Tensor, dict[str, Tensor]]:
    """Each parameter's entry, checked against it. The groups' sizes must have been checked."""
    states = {}
    for group, own in zip(saved["param_groups"], groups):
        for key, p in zip(group["params"], own["params"]):
            state = states[p] = saved["state"].get(key) or {}
            for name in NAMES:
                if not isinstance(state.get(name), Tensor):
                    raise ValueError(f"the checkpoint lacks {name!r} for parameter {key}.")
                check_state_shape(name, key, state[name], p)
    return states
