"""SyncBatchNorm on several ranks gives what one process gives on the joined data."""

import copy
import io
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex import amp
from apex.contrib.cudnn_gbn import GroupBatchNorm2d
from apex.contrib.groupbn import BatchNorm2d_NHWC
from apex.parallel import DistributedDataParallel, SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group
from support import assert_close, no_host_sync
from support.batch_norm import (
    assert_steps_agree,
    expected_step,
    formula,
    make_layer,
    randomised,
    replay_after,
    step,
    widened,
)
from support.ranks import is_on_nccl, on_ranks, the_device

# The shape of a sample, the dtype, whether z is added, and the layer's options.
CASES = [
    ((4,), torch.float32, False, {}),
    ((8, 8), torch.float16, True, {"fuse_relu": True}),
    ((8, 8), torch.bfloat16, False, {"fuse_relu": True, "channel_last": True, "momentum": None}),
    ((4,), torch.float32, False, {"affine": False, "track_running_stats": False}),
    ((3, 2, 5), torch.float64, True, {"eps": 0.3}),
]


def joined_data(sample, dtype, sizes, seed):
    """x, z and dy. Each rank's part has a mean and a spread of its own."""
    generator = torch.Generator().manual_seed(seed)
    parts = [torch.randn(3, size, *sample, generator=generator) * (1 + rank) + rank for rank, size in enumerate(sizes)]
    return torch.cat(parts, 1).to(dtype)


def compare_step(layer, rank, sizes, sample, dtype=torch.float32, added=False, seed=0):
    """Checks this rank's step against its share of one process's. `rank` and `sizes` count within its group."""
    device, layer = the_device(), layer.to(the_device())
    x, z, dy = joined_data(sample, dtype, sizes, seed)
    own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    want = expected_step(layer, x, z if added else None, dy)
    own_dy = torch.zeros_like(dy)
    own_dy[own] = dy[own]
    local = expected_step(layer, x, z if added else None, own_dy)
    want |= {name: want[name][own] for name in ("y", "dx", "dz") if name in want}
    want |= {name: local[name] for name in ("dweight", "dbias") if name in want}
    got = step(layer, x[own].to(device), z[own].to(device) if added else None, dy[own].to(device))
    assert_steps_agree(got, want)
    return [buffer.cpu().clone() for buffer in layer.buffers()]


def train(rank, sizes):
    buffers = []
    for sample, dtype, added, options in CASES:
        layer = make_layer(sample[0], dtype=torch.promote_types(dtype, torch.float32), **options)
        for seed, batches in enumerate((sizes, sizes[::-1], sizes)):
            with replay_after(0):
                buffers += compare_step(layer, rank, batches, sample, dtype, added, seed)
    return buffers


@pytest.mark.parametrize("sizes", [[3, 7], [0, 6, 1], [4, 0, 1, 4]], ids=str)
def test_uneven_and_empty_batches(device, sizes):
    first, *others = on_ranks(len(sizes), train, sizes, device=device)
    assert first and all(all(map(torch.equal, first, other)) for other in others)


def collectives(rank):
    layer, x = make_layer(4, the_device()), torch.randn(3, 4, device=the_device())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(layer, x, None, x)
        if rank == 0:  # the others would never answer
            step(layer.eval(), x, None, x)
            make_layer(4, the_device(), track_running_stats=False).eval()(x)
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


def test_one_collective_each_way_and_none_in_evaluation():
    for names in on_ranks(2, collectives):
        assert len(names) == 2 and "gather" in names[0] and "reduce" in names[1]


def edge_cases(rank):
    layer = make_layer(4, device := the_device())
    before = layer.running_var.clone()
    if not is_on_nccl():  # where the host does not learn the other ranks' counts
        with pytest.raises(ValueError, match="more than 1 value"):
            layer(torch.randn(rank, 4, device=device))
        assert layer.num_batches_tracked == 0

    nothing = torch.randn(0, 4, device=device)
    assert not step(layer, nothing, None, nothing)["dweight"].any() and torch.equal(layer.running_var, before)

    x, _, dy = joined_data((4,), torch.float32, [3, 3], 0).to(device)
    want, own = expected_step(layer, x, None, dy)["dx"][3:], x.chunk(2)[rank].clone().requires_grad_(rank == 1)
    layer(own).relu_().sum().backward()  # the output may be changed in place
    own.grad = None
    layer(own).backward(dy.chunk(2)[rank])  # rank 0 wants no dx, but rank 1 needs its sums
    if rank == 1:
        assert_close(own.grad, want, roundings=2)

    layer.momentum, x = 1.0, x + 1000
    layer(x.chunk(2)[rank])
    assert_close(layer.running_var, x.double().var(0), roundings=8)  # each rank's mean is rounded at 1000
    return True


def test_ranks_that_do_not_look_alike(device):
    assert on_ranks(2, edge_cases, device=device) == [True, True]


def differentiate_twice(rank):
    sizes = [2, 0, 5]
    own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    layer, (x, z, dy) = make_layer(4, fuse_relu=True), joined_data((4, 3), torch.float32, sizes, 0)

    def penalty_gradients(y, x, dy, weight):
        (dx,) = torch.autograd.grad(y.square(), x, dy, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, weight))

    wide = [widened(tensor) for tensor in (x, z, layer.weight, layer.bias)]
    want = penalty_gradients(formula(layer, *wide)[0], wide[0], dy.double(), wide[2])
    layer, x, z, dy = (each.to(the_device()) for each in (layer, x, z, dy))
    part = x[own].requires_grad_()
    got = penalty_gradients(layer(part, z[own]), part, dy[own], layer.weight)
    dist.all_reduce(got[1])
    return [(got[0], want[0][own]), (got[1], want[1])]


def test_a_gradient_of_a_gradient(device):
    for pairs in on_ranks(3, differentiate_twice, device=device):
        for got, want in pairs:
            assert_close(got, want, roundings=4)


def small_network():
    torch.manual_seed(1)
    block = [nn.Conv2d(3, 4, 2, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*block, nn.Linear(16, 6, bias=False), nn.BatchNorm1d(6))


def train_network(model, level, wrap, share, device="cpu"):
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)
    model = wrap(amp.initialize(model, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)[0])
    for _ in range(3):
        x, target = torch.randn(12, 3, 3, 3)[share].to(device), torch.randn(12, 6)[share].to(device)
        optimizer.zero_grad()
        with amp.scale_loss((model(x) - target).square().mean(), optimizer) as loss:
            loss.backward()
        optimizer.step()
    return list(model.state_dict().values())


def train_in_parallel(rank, level, is_ours):
    wrap = partial(DistributedDataParallel, message_size=1) if is_ours else nn.parallel.DistributedDataParallel
    return train_network(convert_syncbn_model(small_network()), level, wrap, slice(rank, None, 2), the_device())


@pytest.mark.parametrize("level, is_ours", [("O0", True), ("O0", False), ("O1", True), ("O2", True)])
def test_data_parallel_training_equals_one_process_with_pytorchs_layers(level, is_ours):
    wanted = train_network(small_network(), level, lambda model: model, slice(None))
    for state in on_ranks(2, train_in_parallel, level, is_ours):
        for got, want in zip(state, wanted, strict=True):
            assert_close(got, want, roundings=2, dtype=torch.float32 if level == "O0" else torch.float16)


def compiled(rank):
    dist.all_reduce = dist.distributed_c10d.all_reduce  # the compiler must recognise it, so no rank is held back
    layer = make_layer(4, fuse_relu=True)
    layer.compile(fullgraph=True, backend="aot_eager")
    return compare_step(layer, rank, [3, 5], (4, 3), added=True)


def test_it_compiles_into_one_graph():
    assert all(map(torch.equal, *on_ranks(2, compiled)))


def in_runs_of_two(rank):
    assert create_syncbn_process_group(0) is None
    for size in (3, 8, -2):
        with pytest.raises(AssertionError, match="must divide the 4 ranks"):
            create_syncbn_process_group(size)
    with pytest.raises(AssertionError, match="must divide"):
        BatchNorm2d_NHWC(4, bn_group=3)
    group = create_syncbn_process_group(2)
    synced, last, in_memory = (
        SyncBatchNorm(4, process_group=group),
        BatchNorm2d_NHWC(4, True, 2),
        GroupBatchNorm2d(4, 2),
    )
    assert last.process_group is in_memory.process_group is not None
    assert (in_memory.group_id, in_memory.group_rank) == divmod(rank, 2)
    file = io.BytesIO()
    torch.save(last, file)
    with torch.serialization.safe_globals([BatchNorm2d_NHWC, set]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for layer in (synced, copy.deepcopy(synced), last, loaded, in_memory):
        compare_step(randomised(layer), rank % 2, [2, 3], (4, 3, 4), added=layer.fuse_relu, seed=rank // 2)
    for alone in (BatchNorm2d_NHWC(4), GroupBatchNorm2d(4, 1)):
        compare_step(alone, 0, [3], (4, 3, 4), seed=rank)
    first_pair = dist.new_group([0, 1])
    if rank > 1:
        with pytest.raises(ValueError, match="not in the layer's process_group"):
            SyncBatchNorm(4, process_group=first_pair, device=the_device())(torch.randn(3, 4, device=the_device()))
    return dist.get_process_group_ranks(group)


def test_groups_of_consecutive_ranks():
    assert on_ranks(4, in_runs_of_two) == [[0, 1], [0, 1], [2, 3], [2, 3]]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_under_nccl_the_host_never_waits_and_a_graph_replays(gpu, one_rank, backend, monkeypatch):
    monkeypatch.setenv("APEX_BACKEND", backend)
    layer, (x, z, dy) = make_layer(8, gpu, fuse_relu=True, momentum=None), torch.randn(3, 5, 8, 8, device=gpu).half()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with mock.patch.object(SyncBatchNorm, "_peers", lambda self: dist.group.WORLD), torch.cuda.stream(stream):
        for size in (0, 5):
            step(layer, x[:size], z[:size], dy[:size])
            with no_host_sync():
                step(layer, x[:size], z[:size], dy[:size])
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            got = step(layer, x, z, dy)
    for _ in range(2):
        want = expected_step(layer, x.normal_(), z, dy)
        graph.replay()
        assert_steps_agree(got, want)
    graph.reset()  # NCCL cannot shut down before its graphs
