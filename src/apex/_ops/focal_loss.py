"""Sigmoid focal loss: checks, the PyTorch twin, the choice of path and autograd."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._runtime.autograd import fresh, gradients_through, use_backward_kernel
from apex._runtime.gate import use_kernel
from apex._runtime.precision import compute_dtype

IGNORED = -2
MOST_CLASSES = 2**30  # the kernel counts columns in 32 bits


class Options(NamedTuple):
    real_classes: int
    alpha: float
    gamma: float
    smoothing: float


def settle(
    logits: Tensor, labels: Tensor, divisor: Tensor, real_classes: int, alpha: float, gamma: float, smoothing: float
) -> Options:
    if not torch.jit.is_tracing():  # sizes are tensors there
        _check_tensors(logits, labels, divisor, real_classes)
    if not gamma >= 0:
        raise RuntimeError(f"gamma is {gamma}, but must be 0 or more.")
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing is {smoothing}, but must lie between 0 and 1.")
    return Options(int(real_classes), float(alpha), float(gamma), float(smoothing))


def focal_loss(logits: Tensor, labels: Tensor, divisor: Tensor, options: Options) -> Tensor:
    """The differentiable 0-d float32 loss."""
    if _takes_kernel(logits, labels, divisor):
        return _FocalLoss.apply(logits, labels, divisor.detach() if divisor.requires_grad else divisor, options)
    return focal_loss_torch(logits, labels, divisor, options)


def focal_loss_torch(logits: Tensor, labels: Tensor, divisor: Tensor, options: Options) -> Tensor:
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


def forward_into_context(ctx: Any, logits: Tensor, labels: Tensor, divisor: Tensor, options: Options) -> Tensor:
    """The body of a Function's `forward`."""
    ctx.options = options
    ctx.save_for_backward(logits, labels, divisor)
    if not _takes_kernel(logits, labels, divisor):
        return fresh(focal_loss_torch(logits, labels, divisor, options))
    from apex._kernels.elementwise.focal_loss import forward

    total = forward(logits.contiguous(), labels.long().contiguous(), options)
    return total.div_(divisor.view(()) if divisor.dim() else divisor)


def backward_from_context(ctx: Any, dloss: Tensor) -> Tensor | None:
    """The body of its `backward`: the gradient of the logits."""
    (logits, labels, divisor), options = ctx.saved_tensors, ctx.options
    if not (use_backward_kernel(dloss, logits, labels, divisor) and _fits_kernel(logits)):
        return gradients_through(lambda x: focal_loss_torch(x, labels, divisor, options), (logits,), dloss)[0]
    from apex._kernels.elementwise.focal_loss import backward

    return backward(dloss, logits.contiguous(), labels.long().contiguous(), divisor, options)


class _FocalLoss(torch.autograd.Function):
    forward = staticmethod(forward_into_context)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> Any:
        return backward_from_context(ctx, dloss), None, None, None


def _takes_kernel(logits: Tensor, labels: Tensor, divisor: Tensor) -> bool:
    return use_kernel(logits, labels, divisor) and _fits_kernel(logits)


def _fits_kernel(logits: Tensor) -> bool:
    return logits.numel() > 0 and logits.shape[-1] <= MOST_CLASSES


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
