"""A position bias with the heads adjacent, as T5 makes it, reaches attention in a layout that fused kernels take."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support.optimize import HEADS, WIDTH, Norm, assert_same, pair

LENGTH = 21


class Biased(nn.Module):
    def __init__(self, by_name=True):
        super().__init__()
        self.norm, self.project, self.by_name = Norm(), nn.Linear(WIDTH, WIDTH), by_name
        self.table = nn.Parameter(torch.randn(LENGTH, LENGTH, HEADS))

    def forward(self, x, bias):
        q = self.project(self.norm(x)).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        if self.by_name:
            return F.scaled_dot_product_attention(q, q, q, attn_mask=bias)
        return F.scaled_dot_product_attention(q, q, q, bias)

    def bias(self):
        return self.table.permute(2, 0, 1)[None]


def with_a_padded_query(bias):
    return torch.where(torch.arange(LENGTH, device=bias.device)[:, None] == 2, torch.finfo(bias.dtype).min, bias)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    "form",
    [lambda b: b, torch.Tensor.contiguous, with_a_padded_query, lambda b: b[..., :1], lambda b: b > -1, lambda b: None],
)
def test_results_and_the_gradient_of_the_bias_are_the_same(device, by_name, form):
    (ours, plain), x = pair(Biased(by_name).to(device)), torch.randn(2, LENGTH, WIDTH, device=device)
    assert_same(ours, plain, lambda model: model(x, form(model.bias())))


class Operators(TorchDispatchMode):
    names = ""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names += f"{func} "
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("by_name", [False, True])
def test_the_scores_are_never_stored(gpu, by_name):
    (ours, plain), x = pair(Biased(by_name).to(gpu)), torch.randn(2, LENGTH, WIDTH, device=gpu)
    for model in ours, plain:
        y = model(x, model.bias())
        with Operators() as seen:
            y.sum().backward()
        assert ("softmax" in seen.names) == (model is plain)
