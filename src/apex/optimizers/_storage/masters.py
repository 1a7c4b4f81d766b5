"""A float32 master in each parameter's state. The rule runs on it, and the parameter is its rounded copy."""

import torch
from torch import Tensor

from apex._mixed_precision.checkpoints import MASTER
from apex._mixed_precision.masters import widened
from apex._runtime.precision import HALF_DTYPES, compute_dtype
from apex.optimizers._batches import Rows
from apex.optimizers._storage.formats import WeightFormat


class WithMasters(WeightFormat):
    key = MASTER

    def __init__(self, *dtypes: torch.dtype) -> None:
        self.dtypes = dtypes

    def new(self, parameter: Tensor) -> Tensor:
        return widened(parameter)

    def arrange(self, rows: Rows, extras: list[Tensor | None]) -> None:
        if rows.copies is not None:
            raise ValueError("output_params cannot be used with master weights, whose copies are the parameters.")
        rows.weights = [p if master is None else master for p, master in zip(rows.params, extras)]
        rows.copies = [None if master is None else p for p, master in zip(rows.params, extras)]

    def loaded(self, parameter: Tensor, saved: Tensor) -> Tensor:
        return torch.empty_like(parameter, dtype=compute_dtype(parameter)).copy_(saved.detach())

    def from_master(self, parameter: Tensor, master: Tensor) -> Tensor:
        return self.loaded(parameter, master)

    def to_master(self, parameter: Tensor, saved: Tensor) -> Tensor:
        return saved


HALVES_WITH_MASTERS = WithMasters(*HALF_DTYPES)
