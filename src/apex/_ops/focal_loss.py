"""Sigmoid focal loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._runtime.autograd import gradients_through
from apex._runtime.operation import Operation, Results
from apex._runtime.precision import compute_dtype

IGNORED = -2
MOST_CLASSES = 2**30  # the kernel counts columns in 32 bits


class FocalLoss(Operation):
    """The 0-d float32 loss, from (logits, labels, divisor, real_classes, alpha, gamma, smoothing)."""

    name, tensors = "focal_loss", 3
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return x, torch.arange(x.shape[0], device=x.device), x.new_full((1,), 3), x.shape[1] - 4, 0.25, 2.0, 0.1

    def check(
        self,
        logits: Tensor,
        labels: Tensor,
        divisor: Tensor,
        classes: int,
        alpha: float,
        gamma: float,
        smoothing: float,
    ) -> tuple[int, float, float, float]:
        if not torch.jit.is_tracing():  # sizes are tensors there
            _check_tensors(logits, labels, divisor, classes)
        if not gamma >= 0:
            raise RuntimeError(f"gamma is {gamma}, but must be 0 or more.")
        if not 0 <= smoothing <= 1:
            raise RuntimeError(f"label_smoothing is {smoothing}, but must lie between 0 and 1.")
        return int(classes), float(alpha), float(gamma), float(smoothing)

    def suits_kernels(self, *arguments: Any) -> bool:
        return arguments[0].numel() > 0 and arguments[0].shape[-1] <= MOST_CLASSES

    def twin(self, logits: Tensor, labels: Tensor, divisor: Tensor, *options: Any) -> Tensor:
        real_classes, alpha, gamma, smoothing = options
        dtype = compute_dtype(logits)
        labels = labels.long().unsqueeze(-1)
        counts, positive = labels != IGNORED, labels == torch.arange(real_classes, device=logits.device)
        p = torch.where(counts, logits[..., :real_classes].to(dtype), 0.0)
        z = torch.where(positive, -p, p)
        entropy = -F.logsigmoid(-z)
        if smoothing:
            entropy = entropy - smoothing / 2 * z
        # The factor is 0 or 1 long before the clamp, which keeps an overflowing 0 × ∞ out of the gradient.
        losses = entropy * (gamma * F.logsigmoid(z.clamp(-1e20, 1e20))).exp()
        total = (losses * torch.where(positive, alpha, counts.to(dtype) * (1 - alpha))).sum()
        return (total / divisor.detach().reshape(())).float()

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        divisor: Tensor,
        classes: int,
        alpha: float,
        gamma: float,
        smoothing: float,
    ) -> Results:
        import apex._kernels.elementwise.focal_loss as kernels

        total = kernels.forward(logits.contiguous(), labels.long().contiguous(), (classes, alpha, gamma, smoothing))
        return [total.div_(divisor.view(()) if divisor.dim() else divisor)]

    def forward_shapes(self, logits: Tensor, *_: Any) -> Results:
        return [logits.new_empty((), dtype=torch.float32)]

    def backward(
        self,
        grad: Tensor,
        logits: Tensor,
        labels: Tensor,
        divisor: Tensor,
        classes: int,
        alpha: float,
        gamma: float,
        smoothing: float,
    ) -> Results:
        import apex._kernels.elementwise.focal_loss as kernels

        options = (classes, alpha, gamma, smoothing)
        return [kernels.backward(grad, logits.contiguous(), labels.long().contiguous(), divisor, options)]

    def backward_shapes(self, grad: Tensor, logits: Tensor, *_: Any) -> Results:
        return [logits.new_empty(logits.shape)]

    def backward_twin(self, grad: Tensor, logits: Tensor, *others: Any) -> Results:
        return gradients_through(lambda x: self.twin(x, *others), (logits,), grad)


focal_loss = FocalLoss()


def _check_tensors(logits: Tensor, labels: Tensor, divisor: Tensor, real_classes: int) -> None:
    if logits.dim() == 0 or labels.shape != logits.shape[:-1]:
        raise RuntimeError(
            f"cls_output has shape {tuple(logits.shape)} and cls_targets_at_level {tuple(labels.shape)}. "
            "Give one target for each row of class logits."
        )
    if not logits.is_floating_point():
        raise RuntimeError(f"cls_output has dtype {logits.dtype}, but must be floating-point.")
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise RuntimeError(f"cls_targets_at_level has dtype {labels.dtype}, but must hold class indices (int64).")
    if not isinstance(divisor, Tensor) or divisor.numel() != 1:
        found = f"has shape {tuple(divisor.shape)}" if isinstance(divisor, Tensor) else f"is {divisor!r}"
        raise RuntimeError(f"num_positive_sum {found}, but must be a tensor of one element.")
    for name, tensor in (("cls_targets_at_level", labels), ("num_positive_sum", divisor)):
        if tensor.device != logits.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but cls_output on {logits.device}. Move it there.")
    if not 0 <= real_classes <= logits.shape[-1]:
        raise RuntimeError(f"num_real_classes is {real_classes}, but cls_output has {logits.shape[-1]} columns.")
