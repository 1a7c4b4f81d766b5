"""Cross entropy with label smoothing.

A row counts if its label is a class other than `padding`. Any other row has loss 0 and, under autograd, gradient 0.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from apex._runtime.autograd import gradients_through
from apex._runtime.gate import use_kernel
from apex._runtime.operation import Operation, Results
from apex._runtime.precision import compute_dtype
from apex._runtime.torch_private import materialised


class CrossEntropy(Operation):
    """The loss of each row. Backward gets lse as two terms, whose sum would lose digits to large logits."""

    name, tensors = "cross_entropy", 2

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return x, torch.arange(x.shape[0], device=x.device), 0.1, 0

    def gains_when_compiled(self, *arguments: Any) -> bool:
        """For other widths the compiler pads the products around the loss, and fuses that into the twin."""
        return arguments[0].shape[1] % 8 == 0

    def is_lean(self, *arguments: Any) -> bool:
        return True

    def check(self, logits: Tensor, labels: Tensor, smoothing: float, padding: int) -> tuple[float, int]:
        return _check(logits, labels, smoothing), operator.index(padding)

    def twin(self, logits: Tensor, labels: Tensor, smoothing: float, padding: int) -> Tensor:
        counted = _counted(logits, labels, padding)
        logits = torch.where(counted[:, None], logits, 0.0)  # so that NaN in a row that does not count stays there
        return _losses(logits.log_softmax(1, dtype=compute_dtype(logits)), labels, counted, smoothing)

    def forward(self, logits: Tensor, labels: Tensor, smoothing: float, padding: int) -> Results:
        import apex._kernels.row_softmax.cross_entropy as kernels

        return [*kernels.forward(logits, labels.contiguous(), smoothing, padding, False)]

    def forward_shapes(self, logits: Tensor, *_: Any) -> Results:
        return [logits.new_empty(logits.shape[0], dtype=torch.float32) for _ in range(3)]

    def forward_twin(self, *arguments: Any) -> Results:
        return _forward_torch(*arguments)

    def backward(
        self, grad: Tensor, logits: Tensor, labels: Tensor, tops: Tensor, logs: Tensor, smoothing: float, padding: int
    ) -> Results:
        import apex._kernels.row_softmax.cross_entropy as kernels

        return [kernels.backward(grad, logits, labels.contiguous(), tops, logs, smoothing, padding)]

    def backward_shapes(self, grad: Tensor, logits: Tensor, *_: Any) -> Results:
        return [logits.new_empty(logits.shape)]

    def backward_twin(
        self, grad: Tensor, logits: Tensor, labels: Tensor, tops: Tensor, logs: Tensor, smoothing: float, padding: int
    ) -> Results:
        if torch.is_grad_enabled():
            return gradients_through(lambda x: self.twin(x, labels, smoothing, padding), (logits,), grad)
        return [_backward_torch(grad, logits, labels, tops, logs, smoothing, padding)]


cross_entropy = CrossEntropy()


def cross_entropy_forward(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """The losses and each row's log Σ exp, with no padding index and no autograd."""
    smoothing = _check(logits, labels, smoothing)
    if logits.numel() and use_kernel(logits, labels):
        import apex._kernels.row_softmax.cross_entropy as kernels

        return kernels.forward(logits, labels.contiguous(), smoothing, None, True)[:2]
    with torch.no_grad():
        losses, tops, log_totals = _forward_torch(logits, labels, smoothing, None)
        return losses, tops + log_totals


def cross_entropy_backward(dlosses: Tensor, logits: Tensor, lse: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The gradient from what `cross_entropy_forward` gave. A label that is no class matches no column."""
    smoothing = _check(logits, labels, smoothing)
    for name, tensor in (("grad_loss", dlosses), ("log_sum_exp", lse)):
        _check_one_per_row(name, tensor, logits)
        if not tensor.is_floating_point():
            raise RuntimeError(f"{name} has dtype {tensor.dtype}, but must be floating-point.")
    if logits.numel() and use_kernel(logits, labels, dlosses, lse):
        import apex._kernels.row_softmax.cross_entropy as kernels

        return kernels.backward(dlosses, logits, labels.contiguous(), lse.contiguous(), None, smoothing, None)
    with torch.no_grad():
        return _backward_torch(dlosses, logits, labels, lse, None, smoothing, None)


def _forward_torch(
    logits: Tensor, labels: Tensor, smoothing: float, padding: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    log_probabilities = logits.log_softmax(1, dtype=compute_dtype(logits))
    losses = _losses(log_probabilities, labels, _counted(logits, labels, padding), smoothing)
    return losses, logits.amax(1).to(losses.dtype), -log_probabilities.amax(1)


def _backward_torch(
    dlosses: Tensor,
    logits: Tensor,
    labels: Tensor,
    tops: Tensor,
    log_totals: Tensor | None,
    smoothing: float,
    padding: int | None,
) -> Tensor:
    classes = logits.shape[1]
    dx = logits - tops.to(compute_dtype(logits))[:, None]
    if log_totals is not None:
        dx -= log_totals[:, None]
    dx.exp_().add_(labels[:, None] == torch.arange(classes, device=labels.device), alpha=smoothing - 1.0)
    if smoothing:
        dx -= smoothing / classes
    dx = dx * materialised(dlosses)[:, None]
    if padding is not None:
        dx.masked_fill_(~_counted(logits, labels, padding)[:, None], 0.0)
    return dx.to(logits.dtype).contiguous()


def _counted(logits: Tensor, labels: Tensor, padding: int | None) -> Tensor:
    labels = labels.long()
    is_class = (labels >= 0) & (labels < logits.shape[1])
    return is_class if padding is None else is_class & (labels != padding)


def _losses(log_probabilities: Tensor, labels: Tensor, counted: Tensor, smoothing: float) -> Tensor:
    losses = -log_probabilities.gather(1, torch.where(counted, labels, 0).long()[:, None]).squeeze(1)
    if smoothing:
        losses = (1.0 - smoothing) * losses - smoothing * log_probabilities.mean(1)
    return torch.where(counted, losses, 0.0)


def _check(logits: Tensor, labels: Tensor, smoothing: float) -> float:
    """Returns `smoothing` as a float."""
    if logits.dim() != 2 or logits.shape[1] == 0:
        raise RuntimeError(
            f"logits has shape {tuple(logits.shape)}, but must be (rows, classes) with at least one class. "
            "Flatten its leading dimensions."
        )
    if not logits.is_floating_point():
        raise RuntimeError(f"logits has dtype {logits.dtype}, but must be floating-point.")
    _check_one_per_row("labels", labels, logits)
    if labels.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"labels has dtype {labels.dtype}, but must hold class numbers as int64 or int32.")
    if not 0.0 <= smoothing <= 1.0:
        raise RuntimeError(f"smoothing is {smoothing}, but must lie between 0 and 1.")
    return float(smoothing)


def _check_one_per_row(name: str, tensor: Tensor, logits: Tensor) -> None:
    if tensor.dim() != 1 or tensor.shape[0] != logits.shape[0]:
        raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but logits has {logits.shape[0]} rows.")
    if tensor.device != logits.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but logits is on {logits.device}. Move it there.")
