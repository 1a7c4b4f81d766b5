"""Models whose branches run on streams of their own. Without a GPU, only their values are tested."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from apex._distributed.point_to_point import Transfer
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel
from support import assert_close
from support.ranks import hold_back, on_ranks, the_device


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        hold_back(5)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        hold_back(20)
        return grad.clone()


class Forked(nn.Module):
    """One branch is late in both directions. All start at the fork, before any has touched a weight."""

    def __init__(self, slow):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)) for _ in range(3))
        self.slow, self.streams = slow, []

    def forward(self, x):
        outputs = []
        for stream in self.streams:
            stream.wait_stream(torch.cuda.current_stream())
        for number, branch in enumerate(self.branches):
            with torch.cuda.stream(self.streams[number]) if self.streams else contextlib.nullcontext():
                late = Slow.apply if number == self.slow and self.streams else torch.clone
                outputs.append(late(branch(late(x))).tanh())
        for stream in self.streams:
            torch.cuda.current_stream().wait_stream(stream)
        return torch.stack(outputs).prod(0).sum()


WAYS = [
    "DDP",
    {},
    {"bucket_cap_mb": 1e-3},
    {"bucket_cap_mb": 3e-3, "contiguous_grad_buffer": True},
    {"overlap_param_sync": True},
]
RULE = {"lr": 0.05, "eps": 0.1}


def trained(model, optimizer, x):
    for _ in range(4):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    return [p + 0 for p in model.parameters()]


def on_several_streams(rank, way):
    x = torch.randn(4, 16).to(the_device())
    for slow in range(3):
        plain = Forked(slow).to(x.device)
        model = copy.deepcopy(plain)
        model.streams = [torch.cuda.Stream() for _ in range(3 * x.is_cuda)]
        if way == "DDP":
            got = trained(DistributedDataParallel(model, 300), FusedAdam(model.parameters(), **RULE), x)
        else:
            got = trained(model, DistributedFusedAdam(model.parameters(), **RULE, **way), x)
        for pair in zip(got, trained(plain, FusedAdam(plain.parameters(), **RULE), x), strict=True):
            assert_close(*pair, roundings=2)
    return True


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_gradients_and_weights_pass_between_streams(way):
    assert on_ranks(2, on_several_streams, way) == [True] * 2


def waited_for_elsewhere(rank):
    """The strided receiver has a buffer, which must outlive the copy on the second stream."""
    x = torch.full((64, 64), rank + 1.0, device=the_device())
    received = [torch.zeros_like(x), torch.zeros_like(x).t()]
    hold_back(20)
    transfer = Transfer([(x + 0, rank), (x + 0, 1 - rank)], list(zip(received, (rank, 1 - rank))), None)
    with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else contextlib.nullcontext():
        hold_back(40)
        transfer.wait()
        sums = [tensor.mean() for tensor in received]
    litter = [torch.full_like(x, 9) for _ in range(8)]
    if x.is_cuda:
        torch.cuda.synchronize()
    return [value.item() for value in (*sums, litter[0][0, 0])]


def test_a_transfer_may_end_on_another_stream():
    assert on_ranks(2, waited_for_elsewhere) == [[1, 2, 9], [2, 1, 9]]
