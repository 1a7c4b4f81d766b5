"""`SoftmaxCrossEntropyLoss`."""

from typing import Any

from torch import Tensor

from apex._ops.cross_entropy import cross_entropy
from apex._runtime.autograd import GatedFunction


class SoftmaxCrossEntropyLoss(GatedFunction):
    """`apply(logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False)` gives each row's loss.

        loss = (1 − smoothing) · (lse − x[label]) + smoothing · (lse − mean(x)),  lse = log Σ exp(x)

    `logits` is (N, V) and `labels` (N,). The losses are float32 (float64 for float64), whatever `half_to_float` says.
    A row whose label is `padding_idx`, or no class at all, has loss 0 and gradient 0. **The default ignores class 0.**
    """

    @staticmethod
    def operation(
        logits: Tensor, labels: Tensor, smoothing: float = 0.0, padding_idx: int = 0, half_to_float: bool = False
    ) -> Tensor:
        """What `apply` runs: the loss of each row."""
        return cross_entropy(logits, labels, smoothing, padding_idx)

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        return cross_entropy.forward_into(ctx, logits, labels, smoothing, padding_idx)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> Any:
        return *cross_entropy.backward_from(ctx, grad_loss), None, None, None, None
