"""Group norm beside PyTorch's."""

import torch
import torch.nn.functional as F

from apex._doctor.checks import Pairs, both_ways
from apex.contrib.group_norm.group_norm import torch_group_norm


def group_norm(device: torch.device) -> Pairs:
    return both_ways(
        lambda x, weight, bias: torch_group_norm(x, 2, weight, bias, 1e-5, "silu"),
        lambda x, weight, bias: F.silu(F.group_norm(x.contiguous(), 2, weight, bias, 1e-5)),
        torch.randn(2, 16, 3, 3, device=device).contiguous(memory_format=torch.channels_last),
        *torch.randn(2, 16, device=device),
    )


CHECKS = {"group norm": group_norm}
