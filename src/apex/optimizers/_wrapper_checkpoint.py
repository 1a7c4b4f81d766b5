"""Converts between the two layouts of the 2019 FP16_Optimizers: a master for each parameter, or one for each group."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._distributed.flat import flat_views
from apex._mixed_precision.checkpoints import check_saved

MASTER_KEYS = {False: "fp32_groups", True: "fp32_groups_flat"}

State = dict[str, Any]


def scaler_keys(is_dynamic: bool) -> list[str]:
    """Each is also an attribute of the wrapper, and they are to be assigned in this order."""
    of_dynamic = ["last_overflow_iter", "scale_factor", "scale_window"] if is_dynamic else []
    return ["dynamic_loss_scale", "cur_scale", "cur_iter", *of_dynamic]


def read_checkpoint(saved: State, groups: list[list[Tensor]], as_flat: bool) -> tuple[list[Tensor], State]:
    """Each parameter's master, and the inner optimizer's state dict in the layout asked for."""
    is_flat = MASTER_KEYS[True] in saved
    masters, inner = saved[MASTER_KEYS[is_flat]], saved["optimizer_state_dict"]
    if len(masters) != len(groups):
        raise ValueError(f"the checkpoint has {len(masters)} parameter groups, but this optimizer has {len(groups)}.")
    if is_flat:
        masters = list(map(flat_views, masters, groups))
    for params, values in zip(groups, masters):
        check_saved(params, values)
    if is_flat != as_flat:
        inner = _in_other_layout(inner, groups, as_flat)
    return list(itertools.chain.from_iterable(masters)), inner


def joined_state(states: Sequence[State], params: Sequence[Tensor]) -> State:
    """The state of a flat master, from that of its parameters. One that has none gets zeros."""
    joined: State = {}
    for name in dict.fromkeys(name for state in states for name in state):
        values = [state[name] for state in states if name in state]
        if name == "step":
            joined[name] = max(values)
        elif isinstance(values[0], Tensor):
            zero = values[0].new_zeros(1, dtype=torch.promote_types(values[0].dtype, torch.float32))
            parts = [state.get(name, zero.expand(p.numel())) for state, p in zip(states, params)]
            joined[name] = torch.cat([part.reshape(-1).to(zero.dtype) for part in parts])
        else:
            joined[name] = values[0]
    return joined


def _split_state(state: State, params: Sequence[Tensor]) -> list[State]:
    split: list[State] = [{} for _ in params]
    for name, value in state.items():
        if isinstance(value, Tensor):
            parts = [value.clone() for _ in params] if name == "step" else flat_views(value, params)
        else:
            parts = [value] * len(params)
        for entry, part in zip(split, parts):
            entry[name] = part
    return split


def _in_other_layout(inner: State, groups: list[list[Tensor]], as_flat: bool) -> State:
    converted: State = {"state": {}, "param_groups": []}
    keys = itertools.count()
    for group, params in zip(inner["param_groups"], groups):
        old = [inner["state"].get(key, {}) for key in group["params"]]
        new = [joined_state(old, params)] if as_flat else _split_state(old[0] if old else {}, params)
        group = {name: value for name, value in group.items() if name != "param_names"}
        converted["param_groups"].append({**group, "params": [next(keys) for _ in new]})
        converted["state"].update((k, s) for k, s in zip(converted["param_groups"][-1]["params"], new) if s)
    return converted
