import copy
import functools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import amp_C
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedLAMB, FusedMuon, FusedSGD, muon_param_groups, to_adamw_state_dict
from apex.parallel.LARC import LARC
from support import assert_close
from support.float8 import distance
from support.optimizers import OPTIMIZERS, are_equal, fill_grads
from support.ranks import on_ranks, the_device

BF16 = torch.bfloat16
MAKERS = {
    **{name: declaration.make for name, declaration in OPTIMIZERS.items()},
    "adam-clip": functools.partial(FusedAdam, eps=0.01, lr=0.05, clip_grad_norm=0.1),
    "lamb-clip": functools.partial(FusedLAMB, eps=0.01, lr=0.05, clip_grad_norm=0.1),
    "larc": lambda params: LARC(FusedSGD(params, lr=0.1)),
}
MODES = [
    {"store_param_remainders": True, "exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16},
    {"stochastic_rounding": True, "exp_avg_sq_dtype": BF16},
    {"master_weights": True, "capturable": True},
]


def network(dtype=torch.float32):
    """The last layer's single row leaves some ranks with empty shards."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 1)).to(dtype)


def spread(model, kind):
    model.to(the_device())
    if kind == "fsdp":
        return averaging(model, mesh=init_device_mesh(the_device().type, (dist.get_world_size(),)))
    mesh = mesh_of_two_dimensions()
    if kind == "hsdp":
        return averaging(model, mesh=mesh)
    parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return averaging(model, mesh=mesh["outer"]) if kind == "fsdp and tp" else model


def averaging(model, mesh):
    fully_shard(model, mesh=mesh)
    model.set_force_sum_reduction_for_comms(True)  # in PyTorch 2.8, gloo's reduce-scatter sums when told to average
    return model


@functools.cache
def mesh_of_two_dimensions():
    return init_device_mesh(the_device().type, (2, 2), mesh_dim_names=("outer", "inner"))


def whole(tensors):
    return [t.detach().full_tensor() if isinstance(t, DTensor) else t.detach() for t in tensors]


def train(model, optimizer, part=slice(None), clip=None):
    norms = []
    for step in range(3):
        x = torch.randn(12, 5, generator=torch.Generator().manual_seed(step)).to(model[0].weight.device)
        optimizer.zero_grad()
        model(x[part]).square().mean().backward()
        if clip is not None:
            norms.append(clip_grad_norm_(model.parameters(), 0.1, clip))
        optimizer.step()
    return whole(model.parameters()) + norms


def against_one_process(rank, kind):
    ranks = dist.get_world_size()
    part = {"tp": slice(None), "fsdp and tp": slice(rank // 2, None, 2)}.get(kind, slice(rank, None, ranks))
    cases = [(make, None) for make in MAKERS.values()] + [(MAKERS["sgd"], order) for order in (2, 1, math.inf)]
    for make, clip in cases:
        model, plain = spread(network(), kind), network().to(the_device())
        got = train(model, make(model.parameters()), part, clip)
        for mine, wanted in zip(got, train(plain, make(plain.parameters()), clip=clip), strict=True):
            assert_close(mine, wanted, roundings=2)
    return len(cases)


@pytest.mark.parametrize(("ranks", "kind"), [(2, "fsdp"), (4, "fsdp"), (4, "hsdp"), (4, "tp"), (4, "fsdp and tp")])
def test_every_optimizer_and_clipping_equal_one_process(ranks, kind):
    assert on_ranks(ranks, against_one_process, kind) == [len(MAKERS) + 3] * ranks


def test_fsdp_on_the_kernels(one_rank, gpu):
    assert against_one_process(0, "fsdp") == len(MAKERS) + 3


def step_on_given_gradients(model, optimizer, seeds):
    for seed in seeds:
        fill_grads(plain := list(network(model[0].weight.dtype).parameters()), seed)
        for p, source in zip(model.parameters(), plain):
            is_spread = isinstance(p, DTensor)
            grad = source.grad.to(p.device)
            p.grad = distribute_tensor(grad, p.device_mesh, p.placements) if is_spread else grad
        optimizer.step()
    return whole(model.parameters())


def with_a_distributed_checkpoint(rank, kind, folder, saves):
    warnings.filterwarnings("ignore", "TypedStorage")
    results = []
    for number, (make, dtype) in enumerate(checkpointed()):
        model = spread(network(dtype), kind)
        optimizer, place = make(model.parameters()), f"{folder}/{number}"
        if saves:
            step_on_given_gradients(model, optimizer, range(2))
        saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        if saves:
            dcp.save(saved, checkpoint_id=place)
        else:
            dcp.load(saved, checkpoint_id=place)
            set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        results.append(step_on_given_gradients(model, optimizer, range(2, 5)))
    return results


def checkpointed():
    names = ["adamw", "adam-clip", "adam-2019", "lamb", "lamb-mixed", "sgd-nesterov", "novograd", "adagrad"]
    modes = [(functools.partial(FusedAdam, lr=0.01, **mode), BF16) for mode in MODES]
    return modes + [(MAKERS[name], torch.float32) for name in names]


def in_one_process(rank):
    models = [(network(dtype).to(the_device()), make) for make, dtype in checkpointed()]
    return [step_on_given_gradients(model, make(model.parameters()), range(5)) for model, make in models]


def test_a_distributed_checkpoint_loads_on_another_number_of_ranks(tmp_path):
    runs = [on_ranks(2, with_a_distributed_checkpoint, "fsdp", str(tmp_path), True)[0]]
    runs += [
        on_ranks(n, with_a_distributed_checkpoint, kind, str(tmp_path), False)[-1]
        for n, kind in [(3, "fsdp"), (4, "hsdp")]
    ]
    for (_, dtype), wanted, *results in zip(checkpointed(), on_ranks(1, in_one_process)[0], *runs, strict=True):
        for weights in results:
            if dtype == BF16:  # even the noise is that of one process
                assert are_equal(weights, wanted)
            else:
                torch.testing.assert_close(weights, wanted)


def partial_and_overflowing(rank):
    mesh = init_device_mesh(the_device().type, (2,))
    p = nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Replicate()]))
    partial = DTensor.from_local(torch.full((4,), rank + 1.0, device=the_device()), mesh, [Partial()])
    p.grad = partial.clone()
    FusedSGD([p], lr=1.0).step()
    p.grad = partial.clone()
    norm = clip_grad_norm_([p], 100.0)

    flag, values = torch.zeros(1, dtype=torch.int32, device=the_device()), torch.tensor([1.0, 1.0, 1.0, torch.nan])
    with pytest.raises(RuntimeError, match="partial sum"):
        amp_C.multi_tensor_l2norm(0, flag, [[partial]], False)
    q = nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Shard(0)]))
    q.grad = distribute_tensor(values, mesh, [Shard(0)])
    amp_C.multi_tensor_scale(0, flag, [[q.grad], [q.grad]], 1.0)
    FusedAdam([q], clip_grad_norm=1.0).step()
    peak = clip_grad_norm_([q], 1.0, math.inf)
    return p.to_local().tolist(), norm.item(), flag.item(), q.to_local().tolist(), peak.isnan().item()


def test_partial_gradients_are_summed_and_one_shards_overflow_is_everyones():
    assert on_ranks(2, partial_and_overflowing) == [([-3] * 4, 6, 1, [0, 0], True)] * 2


def test_adamw_continues_from_sharded_state(one_rank):
    model = spread(network(), "fsdp")
    optimizer = FusedAdam(model.parameters())
    step_on_given_gradients(model, optimizer, range(2))
    other = spread(network(), "fsdp")
    other.load_state_dict(copy.deepcopy(model.state_dict()))
    adamw = torch.optim.AdamW(other.parameters())
    adamw.load_state_dict(to_adamw_state_dict(optimizer.state_dict()))
    torch.testing.assert_close(
        step_on_given_gradients(other, adamw, [2]), step_on_given_gradients(model, optimizer, [2])
    )


def between_masters_and_remainders(rank):
    optimizers, model = [], spread(network(BF16), "fsdp")
    for way in ("master_weights", "store_param_remainders", "master_weights"):
        optimizers.append(FusedAdam(model.parameters(), **{way: True}))
        if way == "store_param_remainders":
            step_on_given_gradients(model, optimizers[0], range(2))
        if optimizers[1:]:
            optimizers[-1].load_state_dict(optimizers[-2].state_dict())
    return are_equal(*(whole(optimizer.param_groups_master[0]["params"]) for optimizer in optimizers[::2]))


def test_sharded_masters_pass_through_remainders():
    assert on_ranks(2, between_masters_and_remainders) == [True] * 2


def with_gathered_remainders(rank):
    runs = [spread(network(BF16), "fsdp") for _ in range(2)]
    runs = [(model, FusedAdam(model.parameters(), store_param_remainders=True)) for model in runs]
    step_on_given_gradients(*runs[0], range(2))
    options = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(*runs[0], options=options)
    set_state_dict(*runs[1], model_state_dict=weights, optim_state_dict=state, options=options)
    return are_equal(*(step_on_given_gradients(*run, range(2, 5)) for run in runs))


def with_8_bit_moments(rank, kind, folder, saves):
    """The moments, and the weights two steps later."""
    warnings.filterwarnings("ignore", "TypedStorage")
    model = spread(network(), kind) if kind else network().to(the_device())
    groups = muon_param_groups(model, kinds={"2.weight": "adamw"})
    groups = [{**group, "params": [p for _, p in group["params"]]} for group in groups]
    optimizer = FusedMuon(groups, exp_avg_dtype=torch.uint8, exp_avg_sq_dtype=torch.uint8)
    if saves:
        step_on_given_gradients(model, optimizer, range(2))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    (dcp.save if saves else dcp.load)(saved, checkpoint_id=folder)
    if not saves:
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    moments = whole(value.clone() for state in optimizer.state_dict()["state"].values() for value in state.values())
    return moments, step_on_given_gradients(model, optimizer, range(2, 4))


@pytest.mark.parametrize(("ranks", "kind"), [(2, "fsdp"), (1, None)])
def test_muon_and_8_bit_moments_pass_through_a_distributed_checkpoint(ranks, kind, tmp_path):
    """Other shards have other blocks, so the moments are rounded once more."""
    wanted = on_ranks(ranks, with_8_bit_moments, kind, str(tmp_path), True)[0]
    for other in [(2, "fsdp"), (3, "fsdp"), (4, "hsdp"), (1, None)]:
        got = on_ranks(other[0], with_8_bit_moments, other[1], str(tmp_path), False)[-1]
        for ours, theirs in zip(got, wanted):
            assert are_equal(ours, theirs) or other != (ranks, kind)
            assert max(distance(*pair) for pair in zip(ours, theirs, strict=True)) < 0.03


def test_remainders_can_be_gathered_and_spread_again():
    assert on_ranks(2, with_gathered_remainders) == [True] * 2
