"""Lazy logits under DDP and FSDP."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.logits import causal_loss, pair
from support.ranks import on_ranks, the_device


def trained(model, tokens, is_inside):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(3):
        loss = model(tokens)[0] if is_inside else causal_loss(model(tokens, with_loss=False), tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def under_ddp(rank):
    reports = []
    for option, is_inside in itertools.product(["find_unused_parameters", "static_graph", None], [True, False]):
        *models, tokens = pair(the_device(), tied=True)
        for model in models if option else ():
            model.unused = torch.nn.Parameter(torch.ones(1, device=the_device()))
        wrapped = [DistributedDataParallel(model, **{option: True} if option else {}) for model in models]
        torch.testing.assert_close(*[trained(model, tokens[rank:], is_inside) for model in wrapped])
        reports += models[0].head.reports
    return reports


def sharded(model, **options):
    mesh = init_device_mesh(the_device().type, (2,))
    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh, **options)


def under_fsdp(rank):
    reports, wide = [], MixedPrecisionPolicy(output_dtype=torch.float64)
    cases = [(True, {"reshard_after_forward": True}), (True, {"mp_policy": wide}), (True, {}), (False, {})]
    for (is_inside, options), tied in itertools.product(cases, [False, True]):
        *models, tokens = pair(the_device(), tied=tied)
        results = [trained(sharded(model, **options), tokens[rank:], is_inside) for model in models]
        torch.testing.assert_close(*results, rtol=1.3e-6, atol=1e-5)  # float32's, whatever the output's dtype
        reports += models[0].head.reports

    lazy, plain, tokens = pair(the_device())
    logits, want = sharded(lazy, reshard_after_forward=True)(tokens)[1], plain(tokens)[1]
    with pytest.raises(RuntimeError, match=r"freed, as FSDP does.*skip"):
        logits.argmax()
    lazy.unshard()
    torch.testing.assert_close(logits, want)
    return reports


def in_collectives(rank):
    lazy, plain, tokens = pair(the_device())
    results = []
    for model in (lazy, plain):
        summed, sent = [model(tokens.roll(rank, 0), with_loss=False).detach() for _ in range(2)]
        dist.all_reduce(summed)
        dist.all_gather(gathered := [torch.empty(sent.shape, device=the_device()) for _ in range(2)], sent)
        results.append((summed, gathered))
    torch.testing.assert_close(*results)
    return lazy.head.reports


def test_ddp():
    assert on_ranks(2, under_ddp) == [[True] * 18] * 2


def test_fsdp():
    assert on_ranks(2, under_fsdp) == [[True] * 24] * 2


def test_collectives():
    assert on_ranks(2, in_collectives) == [["allreduce_", "allgather_"]] * 2
