"""Batch norm beside PyTorch's."""

import torch
import torch.nn.functional as F

from apex._doctor.checks import Pairs, both_ways
from apex._ops.batch_norm import batch_norm


def one_process(device: torch.device) -> Pairs:
    ours, theirs = torch.ones(2, 8, device=device), torch.ones(2, 8, device=device)  # the running statistics
    pairs = both_ways(
        lambda x, w, b: batch_norm(x, None, w, b, ours[0], ours[1], None, True, 0.1, 1e-5, False, False, None),
        lambda x, w, b: F.batch_norm(x, theirs[0], theirs[1], w, b, True, 0.1, 1e-5),
        torch.randn(4, 8, 3, 3, device=device),
        *torch.randn(2, 8, device=device),
    )
    return [*pairs, (ours, theirs)]


CHECKS = {"batch norm": one_process}
