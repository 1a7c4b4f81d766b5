"""Reads an optimizer's state dict: ours, NVIDIA Apex's or torch.optim's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex._mixed_precision.checkpoints import check_sizes
from apex.optimizers._options import Group, check_options
from apex.optimizers._storage import Storage


def read_groups(
    saved: Sequence[Group], groups: Sequence[Group], defaults: Group, may_maximize: bool = False
) -> list[Group]:
    """Copies of the saved groups, checked, with our defaults for missing options."""
    check_sizes(saved, groups)
    completed = [{**defaults, **group} for group in saved]
    for group in completed:
        check_options(group, may_maximize)
        if "step" in group:
            group["step"] = int(group["step"])
        if isinstance(group["lr"], Tensor):
            group["lr"] = group["lr"].item()
    return completed


def read_state(
    saved: dict[str, Any], master: Tensor | None, parameter: Tensor, key: Any, names: Sequence[str], storage: Storage
) -> dict[str, Any]:
    """A copy of one parameter's state, on its device, in its layout and in our formats."""
    extras = {its.key for its in storage.readable}
    state = {name: value for name, value in saved.items() if value is not None and name not in extras}
    if any(name != "step" for name in state) and not all(name in state for name in names):
        raise ValueError(
            f"the checkpoint's state for parameter {key} has {sorted(state)}, but this optimizer needs {list(names)}. "
            "It was written by another kind of optimizer."
        )
    for name, value in state.items():
        if name == "step":
            state[name] = int(value)
        elif name in names:
            if value.shape != parameter.shape:
                raise ValueError(
                    f"{name} of parameter {key} has shape {tuple(value.shape)} in the checkpoint, but the parameter "
                    f"has {tuple(parameter.shape)}. The checkpoint is of another model."
                )
            state[name] = storage.loaded_moment(parameter, name, value)
        elif isinstance(value, Tensor):
            state[name] = value.to(parameter.device, copy=True)
    found = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
    return state | storage.loaded_extra(parameter, found, master)
