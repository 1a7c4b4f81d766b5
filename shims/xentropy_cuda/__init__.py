"""Cross entropy with label smoothing, without autograd and without a padding index."""

from torch import Tensor

from apex import __version__
from apex._ops.cross_entropy import cross_entropy_backward, cross_entropy_forward

__all__ = ["__version__", "backward", "forward"]


def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool, /) -> list[Tensor]:
    """The float32 losses, and each row's log Σ exp: float32 if `half_to_float`, else in the logits' dtype."""
    losses, log_sum_exp = cross_entropy_forward(logits, labels, smoothing)
    return [losses, log_sum_exp if half_to_float else log_sum_exp.to(logits.dtype)]


def backward(grad_loss: Tensor, logits: Tensor, log_sum_exp: Tensor, labels: Tensor, smoothing: float, /) -> Tensor:
    """The gradient of the logits, as a new tensor."""
    return cross_entropy_backward(grad_loss, logits, log_sum_exp, labels, smoothing)
