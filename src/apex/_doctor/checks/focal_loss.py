"""Focal loss beside its formula."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex.contrib.focal_loss.focal_loss import focal_loss


def focal(device: torch.device) -> list[tuple[Tensor, Tensor]]:
    logits, labels = torch.randn(6, 8, device=device, requires_grad=True), torch.arange(6, device=device)
    got = focal_loss(logits, labels, torch.ones(1, device=device), 8, 0.25, 2.0)
    hot = torch.eye(6, 8, device=device)
    entropy = F.binary_cross_entropy_with_logits(logits, hot, reduction="none")
    wanted = ((0.75 - 0.5 * hot) * (hot - logits.sigmoid()).square() * entropy).sum()
    return [(got, wanted), *zip(torch.autograd.grad(got, logits), torch.autograd.grad(wanted, logits))]


CHECKS = {"focal loss": focal}
