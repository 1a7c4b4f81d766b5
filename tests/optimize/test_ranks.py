"""An optimized model under DDP and FSDP2 learns what one process learns from the whole batch."""

import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import apex
from support.float8 import let_every_layer_gain
from support.optimize import Decoder, fused, tokens
from support.ranks import on_ranks, the_device


def steps(model, optimizer, batch, clip=None):
    for _ in range(3):
        model(batch).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()


def distance(rank, way, precision):
    """From the untouched run, as a share of how far that has moved."""
    with pytest.MonkeyPatch.context() as patch:
        let_every_layer_gain(patch.setattr)
        return distance_of_training(rank, way, precision)


def distance_of_training(rank, way, precision):
    model, batch = Decoder().to(the_device()), tokens(4).to(the_device())
    start, plain = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    steps(plain, torch.optim.SGD(plain.parameters(), 0.1, 0.9), batch, 0.5)
    if way == "optimized, then sharded":
        apex.optimize(model)
    if "sharded" in way:
        for part in (*model.blocks, model):
            fully_shard(part, mesh=init_device_mesh(the_device().type, (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    apex.optimize(model, optimizer, precision=precision, clip_grad_norm=0.5)
    wrapped = DistributedDataParallel(model) if way == "DDP" else model
    steps(wrapped, optimizer, batch.chunk(2)[rank])
    assert set(fused(wrapped)) == {"head", "norm", "mlp", "rope", "add_norm", "qkv"} | ({precision} & {"fp8"})
    assert len(get_state_dict(wrapped, optimizer)[1]["state"]) == len(start)
    got = {n: t.full_tensor() if "sharded" in way else t for n, t in apex.float32_state_dict(model, optimizer).items()}
    got, want, start = (torch.cat([t.flatten() for t in side.values()]) for side in (got, plain.state_dict(), start))
    return ((got - want).norm() / (want - start).norm()).item()


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("bf16", 4 * 2**-7), ("fp8", 2**-3)])
@pytest.mark.parametrize("way", ["DDP", "sharded", "optimized, then sharded"])
def test_two_ranks(way, precision, tolerance):
    assert max(on_ranks(2, distance, way, precision)) < tolerance


def test_the_precision_cannot_change_inside_ddp(one_rank):
    model = DistributedDataParallel(Decoder())
    for given in model, model.module, model.module.blocks[0]:
        with pytest.raises(ValueError, match="before wrapping"):
            apex.optimize(given, torch.optim.AdamW(given.parameters()), precision="bf16")
