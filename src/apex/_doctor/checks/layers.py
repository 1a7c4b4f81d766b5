"""The dense layers and attention, beside plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._doctor.checks import Pairs, both_ways
from apex._ops.weight_gradient import accumulate_weight_gradient
from apex.contrib.fmha import FMHAFun
from apex.mlp import mlp_function


def mlp(device: torch.device) -> Pairs:
    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(x, weight, bias).relu()

    # Whole numbers keep both sides on the same side of the ReLU's corner.
    tensors = [torch.randint(-2, 3, shape, device=device).float() for shape in [(40, 16), (32, 16), (32,)]]
    return both_ways(lambda *arguments: mlp_function(1, 1, *arguments), plain, *tensors)


def packed_attention(device: torch.device) -> Pairs:
    def plain(qkv: Tensor) -> Tensor:
        sequences = [rows.permute(1, 2, 0, 3) for rows in qkv.split([5, 11])]
        return torch.cat([((q @ k.mT / 4).softmax(2) @ v).transpose(0, 1) for q, k, v in sequences])

    offsets = torch.tensor([0, 5, 16], dtype=torch.int32, device=device)
    qkv = torch.randn(16, 3, 2, 16, device=device)
    return both_ways(lambda x: FMHAFun.apply(x, offsets, 0.0, 11, True), plain, qkv)


def weight_gradient(device: torch.device) -> Pairs:
    x, dy, main_grad = (torch.randn(16, 16, device=device) for _ in range(3))
    wanted = main_grad + dy.T @ x
    accumulate_weight_gradient(x, dy, main_grad)
    return [(main_grad, wanted)]


CHECKS = {"dense layers": mlp, "packed attention": packed_attention, "weight gradient": weight_gradient}
PYTORCH_ONLY = {"weight gradient"}
