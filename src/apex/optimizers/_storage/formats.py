"""What a storage format has to say. These two classes are the plain formats. None has any state of its own."""

import torch
from torch import Tensor

from apex._ops.multi_tensor.shards import local_part
from apex.optimizers._batches import Rows


class WeightFormat:
    """Weights as they are, rounded to the nearest at every step."""

    dtypes: tuple[torch.dtype, ...] = ()  # of the parameters whose small updates it keeps
    key: str | None = None  # of the tensor that each of those has in its state
    is_dithered = False

    def check(self, dtypes: set[torch.dtype]) -> None:
        """Raise if weights of one of these cannot be kept."""

    def new(self, parameter: Tensor) -> Tensor:
        """The tensor under `key`, at the first step."""
        raise NotImplementedError

    def split(self, parameter: Tensor, exact: Tensor) -> Tensor:
        """Round `exact` into the parameter, and return the tensor under `key` that keeps the rest."""
        local_part(parameter).detach().copy_(local_part(exact))
        return exact

    def arrange(self, rows: Rows, extras: list[Tensor | None]) -> None:
        """Give the rule its weights and copies. `extras` has each parameter's tensor under `key`, or None."""

    # Checkpoints. Between two formats, values pass as masters.

    def saved(self, extra: Tensor) -> Tensor:
        return extra

    def loaded(self, parameter: Tensor, saved: Tensor) -> Tensor:
        raise NotImplementedError

    def to_master(self, parameter: Tensor, saved: Tensor) -> Tensor | None:
        raise NotImplementedError

    def from_master(self, parameter: Tensor, master: Tensor) -> Tensor:
        raise NotImplementedError


class MomentFormat:
    """A moment in `dtype`, rounded to the nearest."""

    is_dithered = False

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def new(self, parameter: Tensor) -> Tensor:
        return torch.zeros_like(parameter, dtype=self.dtype)

    def loaded(self, parameter: Tensor, saved: Tensor) -> Tensor:
        """A copy on the parameter's device and in its layout, from any floating-point dtype."""
        return torch.empty_like(parameter, dtype=self.dtype).copy_(saved.detach())


def refuse_float16(option: str, dtypes: set[torch.dtype]) -> None:
    if torch.float16 in dtypes:
        raise ValueError(f"{option} is for bfloat16 weights, but a parameter is float16. Use master weights for it.")
