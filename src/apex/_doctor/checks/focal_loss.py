"""Focal loss beside its formula."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._doctor.checks import Pairs, both_ways
from apex.contrib.focal_loss.focal_loss import focal_loss


def focal(device: torch.device) -> Pairs:
    labels, hot = torch.arange(6, device=device), torch.eye(6, 8, device=device)

    def plain(logits: Tensor) -> Tensor:
        entropy = F.binary_cross_entropy_with_logits(logits, hot, reduction="none")
        return ((0.75 - 0.5 * hot) * (hot - logits.sigmoid()).square() * entropy).sum()

    positives, logits = torch.ones(1, device=device), torch.randn(6, 8, device=device)
    return both_ways(lambda x: focal_loss(x, labels, positives, 8, 0.25, 2.0), plain, logits)


CHECKS = {"focal loss": focal}
