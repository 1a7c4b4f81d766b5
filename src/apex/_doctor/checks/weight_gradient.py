"""The weight gradient that is added in place, beside plain PyTorch."""

import torch

from apex._doctor.checks import Pairs
from apex._ops.weight_gradient import accumulate_weight_gradient


def weight_gradient(device: torch.device) -> Pairs:
    x, dy, main_grad = (torch.randn(16, 16, device=device) for _ in range(3))
    wanted = main_grad + dy.T @ x
    accumulate_weight_gradient(x, dy, main_grad)
    return [(main_grad, wanted)]


CHECKS = {"weight gradient": weight_gradient}
PYTORCH_ONLY = {"weight gradient"}
