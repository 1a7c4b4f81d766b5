"""Where a state dict holds masters. Either place is read by every optimizer and wrapper."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

# In a parameter's state, where the groups hold the model's parameters.
MASTER = "master_param"
# In a group whose parameters are the masters: a list aligned with "params", with None for those that are not.
MASTERS = "master_params"
# In the first group of a state dict that amp gave between an overflow and its step.
SKIP = "skip_next_step"

StateDict = dict[str, Any]


def split_masters(saved: StateDict, groups: Sequence[dict[str, Any]]) -> tuple[StateDict, list[list[Any]]]:
    """`saved` without its masters, and for each of `groups` a checked list of them, with None where it has none."""
    check_sizes(saved["param_groups"], groups)
    states, bare_groups, masters = dict(saved.get("state", ())), [], []
    for group, own in zip(saved["param_groups"], groups):
        found = list(group.get(MASTERS) or [None] * len(own["params"]))
        for index, key in enumerate(group["params"][: len(found)]):
            if isinstance(entry := states.get(key), dict) and MASTER in entry:
                found[index] = entry[MASTER] if isinstance(entry[MASTER], Tensor) else found[index]
                states[key] = without(entry, MASTER)
        check_saved(own["params"], found)
        masters.append(found)
        bare_groups.append(without(group, MASTERS))
    return {**saved, **({"state": states} if "state" in saved else {}), "param_groups": bare_groups}, masters


def check_sizes(saved: Sequence[dict[str, Any]], groups: Sequence[dict[str, Any]]) -> None:
    sizes, saved_sizes = ([len(group["params"]) for group in side] for side in (groups, saved))
    if sizes != saved_sizes:
        raise ValueError(f"the checkpoint's parameter groups have sizes {saved_sizes}, but this optimizer's {sizes}.")


def check_saved(params: Sequence[Tensor], saved: Sequence[Any]) -> None:
    if len(saved) != len(params):
        raise ValueError(f"the checkpoint has {len(saved)} master weights where there are {len(params)} parameters.")
    for index, (parameter, value) in enumerate(zip(params, saved)):
        if value is not None and value.shape != parameter.shape:
            raise ValueError(
                f"master weight {index} has shape {tuple(value.shape)} in the checkpoint, but its parameter has "
                f"{tuple(parameter.shape)}. The checkpoint is of another model."
            )


def without(entries: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}
