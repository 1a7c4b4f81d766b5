"""Sigmoid focal loss (Lin et al., 2017) for dense detectors."""

from typing import Any

from torch import Tensor

from apex._ops import focal_loss as _op
from apex._runtime.autograd import GatedFunction


def focal_loss(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positive_sum: Tensor,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Σ w·(−t·log σ − (1 − t)·log(1 − σ)) / num_positive_sum over all logits, as a 0-d float32 tensor.

    With s the smoothing, a positive has t = 1 − s/2 and w = alpha·(1 − σ)^gamma, and a negative t = s/2 and
    w = (1 − alpha)·σ^gamma. `cls_output` is (..., C); its columns from `num_real_classes` on are padding. Each anchor's
    target is its positive class, −1 if it has none, or −2 to ignore it.
    """
    if isinstance(num_positive_sum, Tensor) and num_positive_sum.requires_grad:
        num_positive_sum = num_positive_sum.detach()
    tensors = (cls_output, cls_targets_at_level, num_positive_sum)
    return _op.focal_loss(*tensors, num_real_classes, alpha, gamma, label_smoothing)


class FocalLoss(GatedFunction):
    """`FocalLoss.apply` is `focal_loss`."""

    operation = staticmethod(focal_loss)

    @staticmethod
    def forward(
        ctx: Any,
        cls_output: Tensor,
        cls_targets_at_level: Tensor,
        num_positive_sum: Tensor,
        num_real_classes: int,
        alpha: float,
        gamma: float,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        tensors = (cls_output, cls_targets_at_level, num_positive_sum)
        return _op.focal_loss.forward_into(ctx, *tensors, num_real_classes, alpha, gamma, label_smoothing)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> Any:
        return *_op.focal_loss.backward_from(ctx, dloss), None, None, None, None, None, None
