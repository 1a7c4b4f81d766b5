"""Group norm beside PyTorch's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex.contrib.group_norm.group_norm import torch_group_norm


def group_norm(device: torch.device) -> list[tuple[Tensor, Tensor]]:
    x, dy = torch.randn(2, 2, 16, 3, 3, device=device)
    weight, bias = torch.randn(2, 16, device=device)
    inputs = [tensor.requires_grad_() for tensor in (x.contiguous(memory_format=torch.channels_last), weight, bias)]
    got = torch_group_norm(inputs[0], 2, weight, bias, 1e-5, "silu")
    wanted = F.silu(F.group_norm(inputs[0].contiguous(), 2, weight, bias, 1e-5))
    return [(got, wanted), *zip(torch.autograd.grad(got, inputs, dy), torch.autograd.grad(wanted, inputs, dy))]


CHECKS = {"group norm": group_norm}
