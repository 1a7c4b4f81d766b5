"""Clipping within the step: the gradients are measured once, and the update applies the factor as it reads them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.context import StepContext
from apex._ops import scaling
from apex._ops.clipping import clipped_factor
from apex._ops.multi_tensor import Scalar, TensorLists
from apex._ops.multi_tensor.shards import Splits, local_shards


def check_limit(limit: Any) -> None:
    if limit is not None and (isinstance(limit, bool) or not limit > 0):
        raise ValueError(f"clip_grad_norm is {limit}, but it must be a number above 0, or None.")


class Clipping:
    """Of one step's gradients. One pass gives their norm and the overflow check.

    DTensors tell how they are split, and `splits` does for other shards.
    """

    def __init__(self, grads: Sequence[Tensor], device: torch.device, splits: Splits) -> None:
        columns: Any = [grads]
        if splits and (local := local_shards(columns)):
            columns, splits = local[0], local[1] | {g: [*local[1].get(g, ()), *its] for g, its in splits.items()}
        self.overflow = torch.zeros((), dtype=torch.float32, device=device)
        self.norm = scaling.norms(TensorLists(columns, splits=splits or None), flag=self.overflow).total[0]
        self.factor: Scalar = 1.0

    def applied(self, context: StepContext, limit: float) -> StepContext:
        """The context that also clips. From here on, `norm` is unscaled, and `factor` is what clips."""
        if isinstance(inverse := context.inverse_scale, Tensor):
            inverse = inverse.reshape(()).to(self.norm.device)
        self.norm = self.norm if inverse is None else self.norm * inverse
        self.factor = clipped_factor(1.0, self.norm, limit)
        return context._replace(inverse_scale=inverse).scaled(self.factor).skipped_by(self.overflow)
