"""A fused optimizer's state dict. It reads ours, NVIDIA Apex's and torch.optim's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.checkpoints import MASTER, MASTERS, check_sizes, split_masters, without
from apex._mixed_precision.masters import Masters
from apex.optimizers._options import Group, check_options
from apex.optimizers._storage import Storage
from apex.optimizers._storage.coded import HEADERS, decoded


def finish_saving(saved: dict[str, Any], storage: Storage, masters: Masters, capturable: bool) -> None:
    """Counts become numbers, and no scalar stays the tensor that training goes on to change."""
    for group in saved["param_groups"]:
        for name in ("lr", "step"):
            if isinstance(value := group.get(name), Tensor):
                group[name] = int(value) if name == "step" and not capturable else value.clone()
    for key, entry in saved["state"].items():
        if isinstance(entry, dict):
            changed: Any = {"step": int(entry["step"])} if isinstance(entry.get("step"), Tensor) else {}
            if MASTER in entry:
                changed[MASTER] = masters.value_of(entry[MASTER])
            elif (extra := storage.weights.key) in entry:
                changed[extra] = storage.weights.saved(entry[extra])
            if HEADERS in entry:  # the GPU may have no room for moments of twice the size
                entry = decoded(entry, "cpu")
            saved["state"][key] = {**entry, **changed} if changed else entry


@torch.no_grad()
def read(optimizer: Any, saved: dict[str, Any], states: dict[Tensor, dict[str, Any]]) -> dict[str, Any]:
    """Put each parameter's checked state into `states`, and return the rest. The optimizer is not changed."""
    if "param_groups" not in saved or "state" not in saved:
        raise ValueError(
            f"this is no checkpoint of {type(optimizer).__name__}: it has {list(saved)[:5]}, and not state and "
            "param_groups. One rank's share of a sharded optimizer loads only into that class."
        )
    saved, masters = split_masters(_from_sharded_adam(saved), optimizer.param_groups)
    groups = read_groups(saved["param_groups"], optimizer.param_groups, optimizer.defaults, optimizer._may_maximize)
    storage, others = optimizer._storage, saved["state"]
    for group, own, its_masters in zip(groups, optimizer.param_groups, masters):
        group.update({name: own[name] for name in optimizer._kept_options if name in own and name not in group})
        names, found = list(filter(None, optimizer._names_in(group))), {}
        for key, p, master in zip(group["params"], own["params"], its_masters):
            if entry := _read_state(others.pop(key, {}), master, p, key, names, storage):
                found[p] = entry
            if master is not None and p.dtype not in storage.weights.dtypes:
                group[MASTERS] = its_masters  # for an amp.initialize that is yet to come
        optimizer._read_group(group, found)
        states.update(found)
    return {"state": others, "param_groups": groups}


def _from_sharded_adam(saved: dict[str, Any]) -> dict[str, Any]:
    """DistributedFusedAdam has one count for all groups, and its own name for masters. Others stay as they are."""
    if saved.get("format") != 2 or "step" not in saved["state"]:
        return saved
    states = {
        key: {**without(entry, "param"), **({MASTER: entry["param"]} if entry["param"].dtype == torch.float32 else {})}
        for key, entry in without(saved["state"], "step").items()
    }
    groups = [{**group, "step": saved["state"]["step"]} for group in saved["param_groups"]]
    return {"state": states, "param_groups": groups}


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


def check_state_shape(name: str, key: Any, saved: Tensor, parameter: Tensor) -> None:
    if saved.shape != parameter.shape:
        raise ValueError(
            f"{name} of parameter {key} has shape {tuple(saved.shape)} in the checkpoint, but the parameter "
            f"has {tuple(parameter.shape)}. The checkpoint is of another model."
        )


def _read_state(
    saved: dict[str, Any], master: Tensor | None, parameter: Tensor, key: Any, names: Sequence[str], storage: Storage
) -> dict[str, Any]:
    """A copy of one parameter's state, on its device, in its layout and in our formats."""
    saved = decoded(saved)  # someone may have saved `optimizer.state` itself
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
            check_state_shape(name, key, value, parameter)
        elif isinstance(value, Tensor):
            state[name] = value.to(parameter.device, copy=True)
    state |= storage.loaded_moments(parameter, {name: state[name] for name in names if name in state})
    found = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
    return state | storage.loaded_extra(parameter, found, master)
