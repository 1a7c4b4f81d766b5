"""What the rules with running moments share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor import Scalar, foreach


class Moments(NamedTuple):
    """m ← beta1·m + gain1·g and v ← beta2·v + gain2·g², corrected by 1 − exp(log_beta·step).

    The gains and logarithms are taken here, in double precision: float32 holds 1 − 0.999 to four digits only.
    To maximize, gain1 is negative.
    """

    beta1: float
    gain1: float
    log_beta1: float
    beta2: float
    gain2: float
    log_beta2: float
    step: Scalar

    @classmethod
    def of(
        cls,
        betas: Sequence[Scalar],
        step: Scalar,
        bias_correction: bool,
        grad_averaging: bool = True,
        maximize: bool = False,
    ) -> "Moments":
        beta1, beta2 = map(float, betas)
        log1 = math.log(beta1) if bias_correction and beta1 > 0 else -math.inf
        log2 = math.log(beta2) if bias_correction and beta2 > 0 else -math.inf
        gain1 = (1 - beta1 if grad_averaging else 1.0) * (-1 if maximize else 1)
        return cls(beta1, gain1, log1, beta2, 1 - beta2, log2, step if bias_correction else 1.0)

    def corrections(self) -> tuple[Scalar, Scalar]:
        first, second = (log_beta * self.step for log_beta in (self.log_beta1, self.log_beta2))
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return -first.expm1(), -second.expm1()
        return -math.expm1(first), -math.expm1(second)

    def advance(self, g: list[Tensor], m: list[Tensor], v: list[Tensor] | None) -> None:
        foreach.scale_(m, self.beta1)
        foreach.add_(m, g, self.gain1)
        if v is not None:
            foreach.scale_(v, self.beta2)
            torch._foreach_addcmul_(v, g, g, self.gain2)


def split_decay(weight_decay: Scalar, decoupled: bool) -> tuple[Scalar, Scalar]:
    """(the part that joins the gradient, the part that joins the update)."""
    return (0.0, weight_decay) if decoupled else (weight_decay, 0.0)
