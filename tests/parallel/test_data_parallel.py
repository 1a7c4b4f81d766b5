import copy
import gc
import io
import itertools
import os
import pickle
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex._distributed import agreement
from apex._runtime.torch_private import parameters_of
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel, Reducer, SyncBatchNorm
from apex.parallel.distributed import flat_dist_call, split_by_type
from support import assert_close, no_host_sync, torchscript
from support.data_parallel import Branches, branches_of, data, grads_of, loss_of, weights_of
from support.optimizers import are_equal
from support.ranks import on_ranks, the_device

STEPS = 5


def inner(model):
    return getattr(model, "module", model)


def same_unused(model, x, rank, step):
    model(x, ["left"]).sum().backward()


def different_unused(model, x, rank, step):
    model(x, branches_of(rank, step)).square().sum().backward()


def frozen_and_thawed(model, x, rank, step):
    inner(model).left.requires_grad_(step in (0, 3))
    inner(model).right.requires_grad_(step > 1)
    model(x).square().sum().backward()


def several_forwards(model, x, rank, step):
    (model(x) * model(2 * x)).sum().backward()


def submodule_outside(model, x, rank, step):
    (model(x, ["left"]).sum() + inner(model).right(inner(model).stem(x)).square().sum()).backward()


def two_forwards_two_backwards(model, x, rank, step):
    for loss in [model(x).square().sum(), model(-x, ["left"]).sum()]:
        loss.backward()


def retained_graph(model, x, rank, step):
    y = model(x)
    y.sum().backward(retain_graph=True)
    y.square().sum().backward()


def without_the_wrapper(model, x, rank, step):
    (inner(model) if step % 2 == 0 else model)(x).square().sum().backward()


def reentrant_checkpoints(model, x, rank, step):
    """The first gradients arrive in a nested pass. The ranks differ in how often a layer comes, and from when."""
    net = inner(model)
    hidden = net.stem(x)
    for _ in range(1 + (rank + step) % 3 if step else 1):
        hidden = checkpoint(net.middle, hidden.tanh(), use_reentrant=True)
    checkpoint(
        lambda h: checkpoint(net.left, h, use_reentrant=True), hidden, use_reentrant=True
    ).square().sum().backward()


def changing_order(model, x, rank, step):
    net = inner(model)
    first, second = (net.left, net.right) if (rank + step // 2) % 2 else (net.right, net.left)
    second(net.middle(first(net.stem(x)).repeat(1, 3)[:, :7])).square().sum().backward()


def after_a_failed_pass(model, x, rank, step):
    def fail(_):
        raise MemoryError

    if step == 2 and rank == 0:
        hidden = inner(model).stem(x)
        hidden.register_hook(fail)
        with pytest.raises(MemoryError):
            inner(model).left(inner(model).middle(hidden)).sum().backward()
        model.zero_grad()
    model(x).square().sum().backward()


PATTERNS = [
    same_unused,
    different_unused,
    frozen_and_thawed,
    several_forwards,
    submodule_outside,
    two_forwards_two_backwards,
    retained_graph,
    without_the_wrapper,
    reentrant_checkpoints,
    changing_order,
    after_a_failed_pass,
]
OPTIONS = [
    {"message_size": 1},
    {"message_size": 30, "gradient_predivide_factor": 4.0, "retain_allreduce_buffers": True},
    {"delay_allreduce": True},
]


def gradients_in(pattern, model, rank):
    found = []
    for step in range(STEPS):
        model.zero_grad()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs")  # the inner checkpoint's first forward
            pattern(model, data(rank, step, model), rank, step)
        found.append(grads_of(model))
    return found


def assert_summed(got, each_ranks, factor):
    for step, *steps in zip(got, *each_ranks, strict=True):
        for grad, *parts in zip(step, *steps, strict=True):
            present = [part for part in parts if part is not None]
            assert (grad is None) == (not present)
            if present:
                assert_close(grad, sum(present) * factor, roundings=4)


def run_patterns(rank):
    ranks = dist.get_world_size()
    for pattern in PATTERNS:
        wanted = [gradients_in(pattern, Branches().double(), other) for other in range(ranks)]
        for options in OPTIONS:
            model = Branches(seed=rank).to(the_device())
            model.right.requires_grad_(pattern is not frozen_and_thawed)
            assert_summed(gradients_in(pattern, DistributedDataParallel(model, **options), rank), wanted, 1 / ranks)
        if pattern not in (two_forwards_two_backwards, retained_graph):  # whose first sum is summed again
            model = DistributedDataParallel(Branches().to(the_device()), message_size=1, gradient_average=False)
            assert_summed(gradients_in(pattern, model, rank), wanted, 1)
    return len(PATTERNS)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_pattern_gives_the_mean_gradient(ranks):
    assert on_ranks(ranks, run_patterns) == [len(PATTERNS)] * ranks


def test_every_pattern_on_ranks_that_share_a_gpu(gpu):
    assert on_ranks(2, run_patterns, device=gpu) == [len(PATTERNS)] * 2


def test_a_nested_pass_is_reduced_once(one_rank, device):
    model = DistributedDataParallel(Branches().to(device), 1, gradient_average=False, gradient_predivide_factor=2.0)
    wanted = gradients_in(reentrant_checkpoints, Branches().double(), 0)
    assert_summed(gradients_in(reentrant_checkpoints, model, 0), [wanted], 0.5)


def record_traffic(rank, pattern_name):
    """For each step, the sizes of the all-reduces, with 0 where the first layer's gradient was computed."""
    model, log, all_reduce = DistributedDataParallel(Branches().to(the_device()), message_size=20), [], dist.all_reduce
    model.module.stem.weight.register_hook(lambda _: log.append(0))
    dist.all_reduce = lambda tensor, *args, **kwargs: log.append(tensor.numel()) or all_reduce(tensor, *args, **kwargs)
    steps = []
    for step in range(STEPS):
        model.zero_grad()
        globals()[pattern_name](model, data(rank, step, model), rank, step)
        steps.append(log[:])
        log.clear()
    return steps


@pytest.mark.parametrize("pattern", ["same_unused", "several_forwards"])
def test_buckets_leave_during_backward_and_only_once(pattern):
    for _, second, *later in on_ranks(2, record_traffic, pattern):
        assert second.index(0) >= 2
        assert later == [second] * 3
        assert sum(second) < 2 * sum(p.numel() for p in Branches().parameters())  # padding included


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(5, 5), SyncBatchNorm(5))))
        self.extras = nn.ModuleList(nn.Linear(5, 5) for _ in range(6))

    def forward(self, x, rank, step):
        for depth, (layer, extra) in enumerate(zip(self.trunk, self.extras)):
            x = layer(x).tanh()
            x = extra(x) if (rank + step + depth) % 2 else x
        return x.square().sum()


def with_batch_norms(rank):
    overlapped, plain = DistributedDataParallel(Normed().to(the_device()), message_size=1), Normed().to(the_device())
    for step in range(STEPS):
        for model in (overlapped, plain):
            model.zero_grad()
            model(data(rank, step, model), rank, step).backward()
        Reducer(plain).reduce()
        for got, want in zip(grads_of(overlapped), grads_of(plain)):
            torch.testing.assert_close(got, want)
    return True


def test_ranks_that_differ_keep_buckets_apart_from_batch_norms_collectives():
    assert on_ranks(3, with_batch_norms) == [True] * 3


def odd_gradients(rank):
    torch.manual_seed(rank)
    model = nn.Module()
    model.table, model.conv = nn.Embedding(9, 2, sparse=True), nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    dtypes = [torch.float16, torch.bfloat16, torch.float64, torch.complex64]
    model.others = nn.ParameterList([*(torch.randn(3).to(dtype) for dtype in dtypes), torch.zeros(0)])
    model.frozen = nn.Parameter(torch.tensor([rank + 7]), requires_grad=False)
    model.register_buffer("own", torch.tensor(rank))
    slope, row = torch.arange(24.0, device=the_device()).view(2, 3, 2, 2), torch.tensor([rank], device=the_device())
    wrapper = DistributedDataParallel(model.to(the_device()), message_size=4)
    for _ in range(3):
        wrapper.zero_grad()
        loss = model.table(row).sum() + sum(p.real.sum() * (rank + 1) for p in model.others)
        (loss + (model.conv.weight * slope * (rank + 1)).sum()).backward()
    assert model.table.weight.grad.is_sparse
    assert model.table.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5] + [0] * 7
    assert torch.equal(model.conv.weight.grad, slope * 1.5)
    assert [p.grad.tolist() for p in model.others] == [[1.5] * 3] * 4 + [[]]
    return model.frozen.item(), model.own.item(), model.conv.weight.detach()


def test_parameters_of_every_kind_are_broadcast_and_reduced_and_buffers_are_not():
    first, second = on_ranks(2, odd_gradients)
    assert (first[:2], second[:2]) == ((7, 0), (7, 1))
    assert torch.equal(first[2], second[2])


def train_under_amp(rank, steps, file, overflow_at):
    """Rank 1 alone overflows. A `file` that exists is resumed from, and one that does not is written."""
    model = Branches(seed=rank).to(the_device())
    model, optimizer = amp.initialize(model, FusedAdam(model.parameters(), lr=0.01), opt_level="O2", verbosity=0)
    scheduler, model = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), DistributedDataParallel(model, 20)
    parts = [model, optimizer, scheduler, amp]
    resumes = file is not None and os.path.exists(file)
    for part, state in zip(parts, torch.load(file, weights_only=True) if resumes else ()):
        part.load_state_dict(state)
    history = []
    for step in range(*steps):
        optimizer.zero_grad()
        loss = loss_of(model, rank, step) * (1e30 if (rank, step) == (1, overflow_at) else 0.1)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        scheduler.step()
        history.append([p.detach().clone() for p in amp.master_params(optimizer)])
    if file is not None and not resumes and rank == 0:
        torch.save([part.state_dict() for part in parts], file)
    return history, amp.state_dict()["loss_scaler0"]["loss_scale"]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_all_ranks_skip_an_overflow_and_o2_resumes_exactly(ranks, tmp_path):
    whole = on_ranks(ranks, train_under_amp, (0, 6), None, 1)
    on_ranks(ranks, train_under_amp, (0, 3), str(tmp_path / "saved"), 1)
    resumed = on_ranks(ranks, train_under_amp, (3, 6), str(tmp_path / "saved"), 1)
    for (history, scale), (rest, resumed_scale) in zip(whole, resumed):
        assert [are_equal(*pair) for pair in itertools.pairwise(history)] == [True] + [False] * 4
        assert scale == resumed_scale == 32768
        assert are_equal(history[-1], whole[0][0][-1])
        assert are_equal(rest[-1], history[-1])


def reduce_by_hand(rank):
    model = Branches(seed=rank).to(the_device())
    reducer = Reducer(model)
    loss_of(model, rank, 0).backward()
    reducer.reduce()
    tensors = [torch.full((2, 3), rank + 1.0).t(), torch.tensor([2 * rank + 2]), torch.tensor(rank + 1.0).half()]
    tensors = [tensor.to(the_device()) for tensor in tensors]
    Reducer({"a": tensors[:1], "b": ["text", None, tensors[1:]]}).reduce()
    weight = nn.Parameter(torch.full((2,), float(rank), device=the_device()))
    flat_dist_call([weight], dist.broadcast, (1,))
    return grads_of(model), [tensor.flatten()[0].item() for tensor in (*tensors, weight)]


def test_reducer_and_flat_calls():
    reference = Branches().double()
    (loss_of(reference, 0, 0) + loss_of(reference, 1, 0)).backward()
    for grads, values in on_ranks(2, reduce_by_hand):
        assert_summed([grads], [[grads_of(reference)]], 0.5)
        assert values == [1.5, 3, 1.5, 1]
    assert list(split_by_type([torch.ones(1).half(), torch.ones(1), torch.ones(2).half()])) == [
        "torch.HalfTensor",
        "torch.FloatTensor",
    ]


def halving(device="cpu", **options):
    model = Branches().to(device)
    return DistributedDataParallel(model, 20, gradient_average=False, gradient_predivide_factor=2.0, **options)


def share_of_gradient(model):
    """0.5 if `halving` has reduced the pass once."""
    model.zero_grad()
    y = model(data(0, like=model))
    (y.sum() + y.detach().sum()).backward()
    return inner(model).left.bias.grad[0].item() / 4


def saved_and_loaded(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_reduces_its_own_gradients(one_rank, duplicate):
    model = halving()
    share_of_gradient(model)
    assert [share_of_gradient(duplicate(model)), share_of_gradient(model)] == [0.5, 0.5]
    assert share_of_gradient(duplicate(model.module)) == 1


def test_a_discarded_wrapper_stops_at_once(one_rank):
    gc.disable()
    try:
        model = halving()
        share_of_gradient(model)
        model = model.module
        assert share_of_gradient(model) == 1
    finally:
        gc.enable()


def test_no_sync(one_rank):
    model = halving()
    with model.no_sync():
        assert share_of_gradient(model) == 1
    assert share_of_gradient(model) == 0.5


def test_the_module_may_change_after_wrapping(one_rank):
    model = halving()
    shares = [share_of_gradient(model)]
    model.module.left = nn.Linear(7, 3)
    shares.append(share_of_gradient(model))
    shares.append(share_of_gradient(model.double()))
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert [*shares, share_of_gradient(model), share_of_gradient(model)] == [0.5] * 5


def test_a_compiled_model(one_rank):
    model = torch.compile(halving(), backend="aot_eager")
    assert [share_of_gradient(model) for _ in range(3)] == [0.5] * 3


def test_retained_buffers_are_ordered_by_dtype(one_rank):
    model = nn.ParameterList(
        torch.ones(i + 1, dtype=t) for i, t in enumerate([torch.double, torch.float, torch.half] * 2)
    )
    wrapper = DistributedDataParallel(model, delay_allreduce=True, retain_allreduce_buffers=True)
    sum(p.sum() * i for i, p in enumerate(model)).backward()
    assert [flat.tolist() for flat in wrapper.allreduce_buffers] == [
        [2] * 3 + [5] * 6,
        [1] * 2 + [4] * 5,
        [0] + [3] * 4,
    ]


def test_misuse_is_named(tmp_path):
    with pytest.raises(RuntimeError, match="init_process_group"):
        halving()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(RuntimeError, match="already inside DistributedDataParallel"):
        amp.initialize(halving(), opt_level="O2")
    with pytest.raises(ValueError, match="gradient_predivide_factor is 0"):
        DistributedDataParallel(Branches(), gradient_predivide_factor=0)
    with pytest.raises(TypeError, match="no device_ids"):
        DistributedDataParallel(Branches(), [0])
    with pytest.raises(TypeError, match="module is a list"):
        DistributedDataParallel([Branches()])


def test_backward_does_not_wait_for_the_gpu_and_can_be_captured(one_rank, gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model, x = halving(gpu), data(0).to(gpu)
        for _ in range(3):
            share_of_gradient(model)
        with no_host_sync():
            model(x).sum().backward()
    torch.cuda.synchronize()
    model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        model(x).sum().backward()
    graph.replay()
    assert model.module.left.bias.grad.tolist() == [2.0] * 3
    del graph


def test_the_vote_does_not_wait_for_kernels(one_rank, gpu):
    agreement._largest([0, 1], gpu, None)
    torch.cuda._sleep(2 * 10**9)
    assert agreement._largest([3, 1], gpu, None) == [3, 1]
    assert not torch.cuda.current_stream().query()


def test_training_equals_one_process_on_the_joined_data():
    reference = Branches().double()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        reference(torch.cat([data(rank, step) for rank in range(6)]).double()).square().mean().backward()
        optimizer.step()
    for weights in on_ranks(3, train_with_accumulation):
        for got, want in zip(weights, weights_of(reference)):
            assert_close(got, want)


def train_with_accumulation(rank):
    model = DistributedDataParallel(Branches(seed=rank).to(the_device()), message_size=20)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        with model.no_sync():
            (model(data(rank, step, model)).square().mean() / 2).backward()
        (model(data(rank + 3, step, model)).square().mean() / 2).backward()
        optimizer.step()
    return weights_of(model)


def test_the_quick_walk_finds_what_pytorchs_does():
    shared = nn.Linear(2, 2, bias=False)
    scripted = torchscript.script(nn.Linear(1, 1)) if torchscript.EXISTS else nn.Linear(1, 1)
    model = nn.Sequential(Branches(), shared, nn.Sequential(scripted, shared), nn.Linear(2, 2))
    model[3].weight, model[0].left = shared.weight, None
    assert list(map(id, parameters_of(model))) == list(map(id, model.parameters()))


def test_backward_inside_a_compiled_function(one_rank):
    model = halving()
    assert [torch.compile(share_of_gradient, backend="eager")(model) for _ in range(2)] == [0.5] * 2


def test_hooks_from_two_threads_take_turns(one_rank, monkeypatch):
    """As for a module on two GPUs. One thread is held inside a send while the other brings its gradients."""
    params = nn.ParameterList(torch.zeros(4) for _ in range(8))
    model, all_reduce, waiting = DistributedDataParallel(params, message_size=1), dist.all_reduce, []

    def start_the_other(*args, **kwargs):
        if waiting:
            (thread := waiting.pop()).start()
            thread.join(0.3)
        return all_reduce(*args, **kwargs)

    monkeypatch.setattr(dist, "all_reduce", start_the_other)
    sum(p.sum() for p in params).backward()  # shows it the order
    model.zero_grad()
    first, second = (sum((p * 3).sum() for p in half) for half in (list(params)[:4], list(params)[4:]))
    waiting.append(other := threading.Thread(target=first.backward))
    with params[4].register_post_accumulate_grad_hook(lambda _: other.join()):
        second.backward()
    assert [p.grad[0].item() for p in params] == [3] * 8
