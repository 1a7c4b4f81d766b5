"""However the ranks hold a matrix, it is orthogonalised whole, and once."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from apex import amp
from apex.optimizers import FusedAdam, FusedMuon, muon_param_groups
from apex.optimizers._muon import chunks
from apex.parallel import DistributedDataParallel
from apex.transformer import parallel_state
from apex.transformer.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from support.float8 import distance
from support.muon import ERROR, total_move
from support.optimizers import are_equal
from support.ranks import on_ranks, the_device


def network():
    """The last hidden layer has fewer rows than there may be ranks."""
    torch.manual_seed(0)
    sizes = [8, 24, 8, 24, 8, 3, 2]
    return nn.Sequential(*map(nn.Linear, sizes, sizes[1:])).to(the_device())


def whole(tensors):
    return [t.detach().full_tensor() if isinstance(t, DTensor) else t.detach().clone() for t in tensors]


def spread(model, kind):
    size = dist.get_world_size()
    if kind == "ddp":
        return DistributedDataParallel(model)
    if kind == "fsdp":
        mesh = init_device_mesh(the_device().type, (size,))
    else:
        mesh = init_device_mesh(the_device().type, (2, size // 2), mesh_dim_names=("outer", "inner"))
    if "tp" in kind:
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return model if kind == "tp" else fully_shard(model, mesh=mesh["outer"] if "tp" in kind else mesh)


def moves(rank, kind, room):
    """The ranks have the same data, so that the gradients are one process's. Also counts the matrices worked on."""
    counts, iterate = [], chunks.orthogonalize
    chunks.orthogonalize = lambda x, *rest: counts.append(len(x)) or iterate(x, *rest)
    chunks.WORK_BYTES = chunks._CPU_WORK_BYTES = room
    model = spread(network(), kind)
    optimizer = FusedMuon(muon_param_groups(model), 0.1, 0.0, process_group=dist.group.WORLD if kind == "ddp" else None)
    matrices = optimizer.param_groups[0]["params"]
    start, grads = whole(matrices), []
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(64, 8).to(the_device())).sum().backward()
        for p in matrices:  # those of this narrow network are far from well-conditioned
            values = torch.randn(p.shape).to(p.device)
            p.grad = like(p, values) if isinstance(p, DTensor) else values
        grads.append(whole(p.grad for p in matrices))
        optimizer.step()
    return [after - before for after, before in zip(whole(matrices), start)], list(zip(*grads)), sum(counts) // 2


def like(p, values):
    """Through what FSDP2 over tensor parallelism has, too, where `distribute_tensor` does not serve."""
    (chunk,) = p.__create_chunk_list__()
    part = values[tuple(slice(start, start + size) for start, size in zip(chunk.offsets, p.to_local().shape))]
    return DTensor.from_local(part.contiguous(), p.device_mesh, p.placements, shape=p.shape, stride=p.stride())


@pytest.mark.parametrize(
    ("ranks", "kind", "room", "counts"),
    [
        (2, "ddp", 2**20, [3, 2]),
        (3, "ddp", 1, [2, 2, 1]),
        (3, "fsdp", 2**20, [2, 2, 1]),
        (4, "fsdp", 1, [2, 1, 1, 1]),
        (4, "hsdp", 2**20, [2, 1, 1, 1]),
        (4, "tp", 2**20, [4] * 4),  # three layers are not parallel
        (4, "fsdp and tp", 2**20, None),
    ],
)
def test_ranks_equal_one_process(ranks, kind, room, counts):
    results = on_ranks(ranks, moves, kind, room)
    for got, grads, _ in results:
        assert are_equal(got, results[0][0])
        for move, its_grads in zip(got, grads, strict=True):
            assert distance(move, total_move(its_grads)) < ERROR
    assert counts is None or [count for *_, count in results] == counts


def stacks(rank):
    mesh, found = init_device_mesh(the_device().type, (dist.get_world_size(),)), []
    cases = [(Shard(0), True), (Shard(1), True), (Shard(2), True), (Replicate(), True), (Shard(0), False)]
    for placement, stacked in cases:
        grad = torch.randn(2, 7, 20).to(the_device())
        p = nn.Parameter(distribute_tensor(torch.zeros_like(grad), mesh, [placement]))
        p.grad = distribute_tensor(grad, mesh, [placement])
        FusedMuon([{"params": [p], "stacked": stacked}], 0.1, 0.0).step()
        found.append(distance(*whole([p]), total_move([grad], stacked=stacked)))
    return max(found)


def test_stacks_and_convolutions_split_along_any_dimension():
    assert max(on_ranks(3, stacks)) < ERROR


def megatrons_layers(rank):
    """Under O2 the masters have no tags."""
    parallel_state.initialize_model_parallel(2)
    found = []
    for level, stride in (("O0", 1), ("O2", 3)):
        options = {"stride": stride, "use_cpu_initialization": True}
        model = nn.ModuleList(kind(12, 48, False, **options) for kind in (ColumnParallelLinear, RowParallelLinear))
        model.to(the_device())
        optimizer = FusedMuon(muon_param_groups(model), 0.1, 0.0)
        grads, parts = torch.randn(2, 48, 12).half().to(the_device()), []
        for layer, dim in zip(model, (0, 1)):
            nn.init.zeros_(layer.weight)
            parts.append(lambda whole, dim=dim: torch.cat(whole.chunk(2 * stride, dim)[rank::2], dim))  # noqa: B023
        amp.initialize(model, optimizer, opt_level=level, loss_scale=1.0, verbosity=0)
        with amp.scale_loss(
            sum((m.weight * part(g)).sum() for m, part, g in zip(model, parts, grads)), optimizer
        ) as loss:
            loss.backward()
        optimizer.step()
        found += [distance(m.weight, part(total_move([g]))) for m, part, g in zip(model, parts, grads)]
    parallel_state.destroy_model_parallel()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    with pytest.raises(RuntimeError, match="tensor_group"):
        FusedMuon(model.parameters()).step()
    return max(found)


def test_the_layers_of_apex_transformer():
    assert max(on_ranks(2, megatrons_layers)) < ERROR


def clipping_megatrons_shards(rank):
    """A row-parallel layer's bias is on both ranks, and counts once."""
    parallel_state.initialize_model_parallel(2)
    mesh = init_device_mesh(the_device().type, (2,))
    of_weight, of_bias, of_other = torch.randn(3, 4, 6).half().float().to(the_device())
    for kind, level, has_dtensor in (FusedMuon, "O0", True), (FusedMuon, "O2", False), (FusedAdam, "O2", False):
        layer = RowParallelLinear(6, 4, use_cpu_initialization=True).to(the_device())
        other = nn.Parameter(distribute_tensor(torch.zeros_like(of_other), mesh, [Shard(0)]))
        groups = [{"params": [layer.weight, other]}, {"params": [layer.bias], "use_muon": False}]
        optimizer = kind(groups if has_dtensor else [{"params": [layer.weight]}, groups[1]], clip_grad_norm=0.5)
        amp.initialize(layer, optimizer, opt_level=level, loss_scale=1.0, verbosity=0)
        parts = [of_weight.flatten(), of_bias[:, 0], *[of_other.flatten()] * has_dtensor]
        for is_finite in True, False:
            factor, before = 1.0 if is_finite or rank else torch.inf, layer.bias.detach().clone()
            loss = (layer.weight * of_weight.chunk(2, 1)[rank]).sum() * factor + (layer.bias * of_bias[:, 0]).sum()
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            other.grad = distribute_tensor(of_other, mesh, [Shard(0)])
            optimizer.step()
            optimizer.zero_grad()
            assert torch.equal(layer.bias, before) != is_finite
            assert not is_finite or distance(optimizer.grad_norm, torch.cat(parts).norm()) < 1e-6


def test_clipping_takes_the_norm_of_megatrons_whole_layers():
    on_ranks(2, clipping_megatrons_shards)
