"""The way back to PyTorch's optimizer."""

from typing import Any

import torch

from apex._mixed_precision.checkpoints import MASTERS

_OURS_ALONE = ("bias_correction", "step", "max_grad_norm", "rounding_seed", MASTERS)
_MOMENTS = ("exp_avg", "exp_avg_sq")


def to_adamw_state_dict(state_dict: dict[str, Any]) -> dict[str, Any]:
    """A `FusedAdam` state dict as one that `torch.optim.AdamW` loads and continues from.

    AdamW has no place for masters or remainders, so they are left out. The moments are float32 copies.
    """
    adamw_defaults = torch.optim.AdamW([torch.zeros(1)]).defaults
    states, groups = {}, []
    for number, group in enumerate(state_dict["param_groups"]):
        if "grad_averaging" in group or not group.get("bias_correction"):
            cause = "has bias_correction=False" if group.get("bias_correction") is False else "is not FusedAdam's"
            raise ValueError(f"parameter group {number} {cause}, so AdamW could not continue from it.")
        kept = {name: value for name, value in group.items() if name not in _OURS_ALONE}
        groups.append({**adamw_defaults, **kept, "lr": float(group["lr"]), "params": list(group["params"])})
        for key in group["params"]:
            if "exp_avg" in (state := state_dict["state"].get(key, {})):
                wide = torch.promote_types(state["exp_avg"].dtype, torch.float32)
                step = torch.tensor(float(state.get("step", group.get("step", 0))), dtype=torch.float32, device="cpu")
                states[key] = {"step": step, **{name: state[name].to(wide, copy=True) for name in _MOMENTS}}
    return {"state": states, "param_groups": groups}
