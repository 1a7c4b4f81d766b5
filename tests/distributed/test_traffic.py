"""What a step sends, in how many calls, and when. The speed of real links follows from these."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex.contrib.bottleneck import HaloExchangerSendRecv
from apex.contrib.bottleneck.halo_exchangers import HaloPadder
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.parallel import DistributedDataParallel, Reducer
from benchmarks.training.traffic import traffic_of
from support.data_parallel import grads_of
from support.ranks import on_ranks, the_device

LAYERS, WIDTH = 8, 32
BYTES = LAYERS * WIDTH * WIDTH * 4
VOTE = 12  # bytes


def steady_step(rank, options):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).to(the_device())
    if options is None:
        optimizer, model = torch.optim.SGD(model.parameters()), DistributedDataParallel(model, 2 * WIDTH * WIDTH)
    else:
        optimizer = DistributedFusedAdam(
            model.parameters(), bucket_cap_mb=BYTES / 16 * options["grad_sync_dtype"].itemsize / 2**20, **options
        )

    def step():
        optimizer.zero_grad()
        model(torch.ones(WIDTH, device=the_device())).sum().backward()
        optimizer.step()

    step()
    step()
    return [tuple(call) for call in traffic_of(step, next(model.parameters()))]


def test_ddp_sends_each_gradient_once_and_all_but_the_last_bucket_during_backward():
    bucket = ("all-reduce", BYTES // 4)
    wanted = [(*bucket, True)] * 3 + [("all-reduce", VOTE, False), (*bucket, False)]
    assert on_ranks(2, steady_step, None) == [wanted] * 2


@pytest.mark.parametrize("wire", [torch.float32, torch.bfloat16])
def test_the_sharded_adam_sends_each_gradient_and_each_weight_once(wire):
    size, vote = BYTES // 16 * wire.itemsize, ("all-reduce", VOTE, False)
    wanted = [("reduce-scatter", size, True)] * 3 + [vote, ("reduce-scatter", size, False), vote]
    wanted += [("all-gather", size, False)] * 4
    assert on_ranks(2, steady_step, {"grad_sync_dtype": wire, "param_sync_dtype": wire}) == [wanted] * 2


class Banded(nn.Module):
    """At the first two steps the ranks are alike. From then on each leaves out other layers between the exchanges."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolutions = nn.ModuleList(nn.Conv2d(2, 2, 3, padding=(0, 1)) for _ in range(3))
        self.extras = nn.ModuleList(nn.Conv2d(2, 2, 1) for _ in range(3))
        self.convolutions[1].requires_grad_(False)
        self.pad = HaloPadder(HaloExchangerSendRecv([0, 1], dist.get_rank()))

    def forward(self, x, step):
        for depth, (convolution, extra) in enumerate(zip(self.convolutions, self.extras)):
            x = extra(x) if step < 2 or (dist.get_rank() + step + depth) % 2 else x
            x = convolution(self.pad(x, 1, False, True)).tanh()
        return x.square().sum()


def with_halos(rank, is_sharded):
    model, plain, x = Banded().to(the_device()), Banded().to(the_device()), torch.randn(1, 2, 3, 4).to(the_device())
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.0, bucket_cap_mb=1e-6) if is_sharded else None
    wrapper, orders = model if is_sharded else DistributedDataParallel(model, message_size=1), []
    for step in range(5):
        (optimizer or model).zero_grad()
        loss = wrapper(x.requires_grad_() + rank, step)
        orders.append([call[:2] for call in traffic_of(loss.backward)])
        plain.zero_grad()
        plain(x + rank, step).backward()
        Reducer(plain).reduce()
        if optimizer:
            grads = [grad for grad in grads_of(plain) if grad is not None]
            torch.testing.assert_close(optimizer.grad_norm(), nn.utils.get_total_norm(grads))
        else:
            torch.testing.assert_close(grads_of(model), grads_of(plain))
    return orders


@pytest.mark.parametrize("is_sharded", [False, True], ids=["DDP", "sharded Adam"])
def test_ranks_that_differ_keep_buckets_and_halos_in_one_order(is_sharded):
    first, second = on_ranks(2, with_halos, is_sharded)
    assert first == second
    assert [kind for kind, _ in first[-1]].count("send") == 3


def small_benchmark(rank):
    from benchmarks.training.data_parallel import WAYS, measure

    return {way: measure(way, the_device(), layers=2, width=32, tokens=8, steps=1) for way in WAYS}


def test_the_benchmark_runs_and_finds_as_many_bytes_as_pytorch_sends():
    sent = {way: round(figures["MiB"], 1) for way, figures in on_ranks(2, small_benchmark)[0].items()}
    assert len(sent) == 5
    assert sent["our DDP"] == sent["PyTorch's DDP"] == 0.1
    assert sent["our sharded Adam"] == sent["PyTorch's ZeRO"] == 0.2
