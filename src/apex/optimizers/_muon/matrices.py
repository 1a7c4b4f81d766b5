"""The options of a Muon group, and the matrices that they make of each parameter."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops.orthogonalization import Iteration
from apex.optimizers._options import Group

# By `adjust_lr_fn`: the factor on the rate, from a matrix's numbers of outputs and inputs.
RATES: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys((None, "original"), lambda outputs, inputs: math.sqrt(max(1, outputs / inputs))),
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
}
_MOST_STEPS = 99


class Matrices(NamedTuple):
    number: int
    rows: int
    columns: int


def matrices_in(shape: torch.Size, group: Group) -> Matrices:
    if group.get("stacked"):
        return Matrices(shape[:-2].numel(), *shape[-2:])
    return Matrices(1, shape[0], shape[1:].numel())


def rate_factor(rows: int, columns: int, group: Group) -> float:
    sides = max(rows, 1), max(columns, 1)
    return RATES[group["adjust_lr_fn"]](*(sides[::-1] if group.get("transposed") else sides))


def iteration_of(group: Group) -> Iteration:
    """Checks the options."""
    if group["adjust_lr_fn"] not in RATES:
        raise ValueError(f"adjust_lr_fn is {group['adjust_lr_fn']!r}, but it must be one of {list(RATES)}.")
    if len(coefficients := group["ns_coefficients"]) != 3:
        raise ValueError(f"ns_coefficients is {coefficients}, but it must be three numbers.")
    if (steps := group["ns_steps"]) not in range(_MOST_STEPS + 1):
        raise ValueError(f"ns_steps is {steps}, but it must be a whole number from 0 to {_MOST_STEPS}.")
    a, b, c = map(float, coefficients)
    return Iteration((a, b, c), int(steps), float(group["eps"]))


def check_shape(p: Tensor, group: Group, number: int) -> None:
    if p.is_complex():
        problem = "is complex, which Muon cannot update. Give it to torch.optim.AdamW"
    elif p.dim() < 2:
        problem = "is no matrix. Put it into a group with use_muon=False, as muon_param_groups does"
    elif p.dim() == 3 and group.get("stacked") is None:
        problem = "may be a stack of matrices or a convolution's weight. Give its group stacked=True or False"
    else:
        return
    index, names = list(map(id, group["params"])).index(id(p)), group.get("param_names", ())
    name = repr(names[index]) if index < len(names) else f"{index} of group {number}"
    raise ValueError(f"parameter {name}, of shape {tuple(p.shape)}, {problem}.")
