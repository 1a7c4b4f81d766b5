"""Checks on the options of a parameter group."""

from typing import Any

from torch.optim.optimizer import required

Group = dict[str, Any]

_ROUNDING = 1e-12  # a schedule that decays to 0 can end this far below it


def check_options(group: Group, may_maximize: bool = False) -> None:
    for name in ("lr", "eps", "weight_decay", "momentum"):
        value = group.get(name, 0)
        if type(value) not in (float, int) and (value is required or not getattr(value, "is_cpu", True)):
            continue
        if not value >= -_ROUNDING:
            raise ValueError(f"{name} is {value}, but it must not be negative.")
    betas = group.get("betas", (0, 0))
    if not (len(betas) == 2 and 0 <= betas[0] < 1 and 0 <= betas[1] < 1):
        raise ValueError(f"betas is {betas}, but it must be two numbers from 0 up to, but not including, 1.")
    for name in ("amsgrad",) if may_maximize else ("amsgrad", "maximize"):
        if group.get(name):
            raise RuntimeError(f"{name}=True is not supported by this fused optimizer. Use torch.optim for it.")
