"""A bfloat16 parameter as the high half of its float32 master, with the low half in its state."""

import torch
from torch import Tensor

from apex._ops.multi_tensor import formats
from apex._ops.multi_tensor.shards import dtensor_type, local_part
from apex.optimizers._batches import Rows
from apex.optimizers._storage.formats import WeightFormat, refuse_float16


class WithRemainders(WeightFormat):
    dtypes, key = (torch.bfloat16,), "param_remainder"

    def check(self, dtypes: set[torch.dtype]) -> None:
        refuse_float16("store_param_remainders", dtypes)

    def new(self, parameter: Tensor) -> Tensor:
        return torch.zeros_like(parameter, dtype=torch.int16)

    def split(self, parameter: Tensor, exact: Tensor) -> Tensor:
        local_part(parameter).detach().copy_(formats.high_half(local_part(exact)))
        return _like(parameter, formats.low_half(local_part(exact)))

    def arrange(self, rows: Rows, extras: list[Tensor | None]) -> None:
        rows.copies, rows.has_remainders = extras, True

    def saved(self, extra: Tensor) -> Tensor:
        """Shards may have to be gathered, and neither NCCL nor gloo has int16."""
        return extra.int() if isinstance(extra, dtensor_type()) else extra

    def loaded(self, parameter: Tensor, saved: Tensor) -> Tensor:
        if saved.shape != parameter.shape or saved.dtype not in (torch.int16, torch.int32):
            raise ValueError(
                f"a {self.key} in the checkpoint is {saved.dtype} of shape {tuple(saved.shape)}, but it must be "
                f"torch.int16 of shape {tuple(parameter.shape)}."
            )
        return torch.empty_like(parameter, dtype=torch.int16).copy_(saved)

    def to_master(self, parameter: Tensor, saved: Tensor) -> Tensor | None:
        if parameter.dtype != torch.bfloat16:
            return None
        return _like(parameter, formats.join(local_part(parameter), local_part(self.loaded(parameter, saved))))

    def from_master(self, parameter: Tensor, master: Tensor) -> Tensor:
        """For the model that `master` rounds to. A tie that went down has no remainder, so it gets the nearest one."""
        value = local_part(master)
        return _like(parameter, formats.low_half(value).where(formats.high_half(value) == value.bfloat16(), 0x7FFF))


def _like(parameter: Tensor, values: Tensor) -> Tensor:
    """This rank's `values` in the parameter's layout, as a DTensor if that is one."""
    local_part(result := torch.empty_like(parameter, dtype=values.dtype)).copy_(values)
    return result


WITH_REMAINDERS = WithRemainders()
