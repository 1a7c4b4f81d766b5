import io

import pytest
import torch
from torch import nn

from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from support import ROOT, assert_close, no_host_sync
from support.data_parallel import Branches, data, loss_of, weights_of
from support.optimizers import BETAS, DECAY, EPS, LR, Declaration, Reference, are_equal, lamb_update
from support.ranks import on_ranks, the_device

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop")

STEPS = 5


def sharded(params, **options):
    return DistributedFusedLAMB(params, **{"lr": LR, "betas": BETAS, "eps": EPS, "weight_decay": DECAY, **options})


def one_process(ranks, options, skipped=()):
    model, clips_first = Branches().double(), not options.get("clip_after_ar", True)
    params = list(model.parameters())
    reference = Reference(Declaration(None, lamb_update, {} if clips_first else options), params)
    for step in (step for step in range(STEPS) if step not in skipped):
        total = [0] * len(params)
        for rank in range(ranks):
            grads = torch.autograd.grad(loss_of(model, rank, step), params, materialize_grads=True)
            grads = [grad.detach() for grad in grads]
            norm = torch.cat([grad.flatten() for grad in grads]).norm()
            factor = min(1, options["max_grad_norm"] / norm) if clips_first else 1
            total = [before + grad * factor / ranks for before, grad in zip(total, grads)]
        for p, grad in zip(params, total):
            p.grad = grad
        reference.step()
        for p, value in zip(params, reference.values):
            p.data.copy_(value)
    return reference.values


VARIANTS = [
    {},
    {"max_grad_norm": 0.1, "grad_averaging": False, "adam_w_mode": False},
    {"max_grad_norm": 0.1, "clip_after_ar": False},
]


def run_variants(rank):
    results, device = [], the_device().type
    for options in VARIANTS:
        model = Branches(seed=rank).to(device)
        optimizer, scaler, flags = sharded(model.parameters(), **options), torch.amp.GradScaler(device, 64.0), []
        for step in range(STEPS):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, rank, step) * (torch.inf if (rank, step) == (1, 2) else 1)).backward()
            if step % 2:
                optimizer.complete_reductions()
            scaler.step(optimizer)
            scaler.update()
            flags.append(optimizer._overflow_buf.item())
        assert (flags, scaler.get_scale()) == ([0, 0, 1, 0, 0], 32)
        results.append(weights_of(model))
    return results


def assert_as_one_process(results):
    for options, *each_ranks in zip(VARIANTS, *results, strict=True):
        assert all(are_equal(weights, each_ranks[0]) for weights in each_ranks)
        for got, want in zip(each_ranks[0], one_process(len(results), options, skipped=[2])):
            assert_close(got, want, roundings=2)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_equal_one_process_and_skip_together(ranks):
    assert_as_one_process(on_ranks(ranks, run_variants))


def test_ranks_that_share_a_gpu_equal_one_process(gpu):
    assert_as_one_process(on_ranks(2, run_variants, device=gpu))


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    return weights_of(model)


def resuming(rank):
    model, other = Branches().to(the_device(), torch.bfloat16), Branches(seed=1).to(the_device(), torch.bfloat16)
    optimizer, fresh = sharded(model.parameters()), sharded(other.parameters())
    train(model, optimizer, rank, range(2))
    torch.save((model.state_dict(), optimizer.state_dict()), stream := io.BytesIO())
    weights, saved = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    assert list(saved) == ["step", "fp32_p", "fp32_m", "fp32_v"]
    fresh.load_state_dict(saved)
    other.load_state_dict(weights)
    assert are_equal(train(other, fresh, rank, range(2, 5)), train(model, optimizer, rank, range(2, 5)))
    assert are_equal(fresh.state_dict().values(), optimizer.state_dict().values())
    return saved


def test_each_ranks_checkpoint_resumes_exactly_and_fits_no_other(one_rank):
    saved = on_ranks(3, resuming)[1]
    optimizer = sharded(Branches().parameters())
    with pytest.raises(ValueError, match="of rank 1 of 3, but this is rank 0 of 1"):
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="fp32_p has shape"):
        optimizer.load_state_dict(dict(saved))
    saved._metadata["format"] = 2
    with pytest.raises(ValueError, match="has format 2"):
        optimizer.load_state_dict(saved)


def two_layers(frozen=(), layout=torch.contiguous_format):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 8, 2), nn.Conv2d(8, 8, 2)).to(memory_format=layout)
    for index in frozen:
        model[index].requires_grad_(False)
    return model, sharded(model.parameters())


def step_once(model, optimizer):
    optimizer.zero_grad()
    model(torch.linspace(-1, 1, 72).view(1, 8, 3, 3)).square().mean().backward()
    optimizer.step()
    return weights_of(model)


@pytest.mark.parametrize(("at_first", "at_last"), [([0], []), ([1], []), ([], [0])])
def test_a_run_that_froze_or_unfroze_a_layer_resumes_exactly(one_rank, at_first, at_last):
    (model, optimizer), (other, fresh) = two_layers(at_first), two_layers(at_last)
    step_once(model, optimizer)
    for index, layer in enumerate(model):
        layer.requires_grad_(index not in at_last)
    step_once(model, optimizer)
    fresh.load_state_dict(optimizer.state_dict())
    other.load_state_dict(model.state_dict())
    assert are_equal(step_once(other, fresh), step_once(model, optimizer))


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        ({"frozen": [0]}, {"frozen": [1]}, "parameter 0 of group 0 was frozen"),
        ({}, {"layout": torch.channels_last}, "parameter 0 of group 0 .* memory format"),
    ],
)
def test_a_share_of_the_same_size_but_of_other_elements_is_refused_without_a_trace(one_rank, saver, loader, message):
    (model, optimizer), untouched = two_layers(**loader), two_layers(**loader)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(two_layers(**saver)[1].state_dict())
    for each in (model, untouched[0]):
        nn.init.ones_(each[0].bias)  # which counts only while there are no masters
    assert are_equal(step_once(model, optimizer), step_once(*untouched))


def test_buckets_that_exist_in_another_order_refuse_a_share(one_rank):
    (model, optimizer), (other, used) = two_layers([1]), two_layers()
    step_once(model, optimizer)
    step_once(other, used)
    model.requires_grad_(True)
    with pytest.raises(ValueError, match="before the first step"):
        used.load_state_dict(optimizer.state_dict())


def test_the_first_checkpoint_format_resumes(one_rank):
    saved = torch.load(ROOT / "tests/data/sharded_optimizers-1.pt", weights_only=True)["lamb"]
    model, whole = Branches(), Branches()
    optimizer = sharded(model.parameters(), lr=1.0)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    wanted = train(whole, sharded(whole.parameters()), 0, range(STEPS))
    torch.testing.assert_close(train(model, optimizer, 0, range(3, STEPS)), wanted)


@pytest.mark.parametrize(
    ("set_rate", "rates"),
    [
        (lambda optimizer: None, [0.25, 0.5]),
        (lambda optimizer: optimizer._lr.fill_(0.25), [0.25, 0.25]),
        (lambda optimizer: optimizer._lr.data.fill_(0.125), [0.125, 0.125]),
        (lambda optimizer: setattr(optimizer, "_lr", torch.tensor([0.125])), [0.125, 0.125]),
    ],
)
def test_the_groups_rates_hold_until_the_caller_sets_one(one_rank, device, set_rate, rates):
    params = [
        nn.Parameter(torch.ones(3, dtype=dtype, device=device)) for dtype in (torch.half, torch.float, torch.float)
    ]
    optimizer = sharded([{"params": params[:1]}, {"params": params[1:], "lr": 0.5}], lr=0.25)
    params[2].requires_grad_(False)
    set_rate(optimizer)
    sum(p.sum() for p in params).backward()
    optimizer.step()
    assert [1 - p[0].item() for p in params] == pytest.approx([*rates, 0], abs=1e-3)
    assert params[0].grad.tolist() == [1] * 3


def test_gradients_that_come_after_the_reduction_count(one_rank):
    p = nn.Parameter(torch.ones(4))
    optimizer = sharded([p])
    p.sum().backward()
    optimizer.complete_reductions()
    optimizer.zero_grad()
    (2 * p).sum().backward()
    optimizer.step()
    assert optimizer.L2_grad_norm.tolist() == [4]


@pytest.mark.parametrize("options", VARIANTS, ids=range(3))
def test_no_call_waits_for_the_gpu(one_rank, gpu, options):
    def step():
        optimizer.zero_grad()
        optimizer._lazy_init_stage1()
        scaler.scale(model(x).float().square().mean()).backward()
        optimizer._lazy_init_stage2()
        optimizer.set_global_scale(scaler._get_scale_async())
        optimizer.complete_reductions()
        scaler.step(optimizer)
        scaler.update()

    model, x = Branches().to(gpu).half(), data(0).to(gpu).half()
    optimizer, scaler = sharded(model.parameters(), **options), torch.amp.GradScaler(init_scale=8.0)
    step()
    with no_host_sync():
        step()
    assert optimizer.state_dict()["step"].item() == 2


@pytest.mark.parametrize("assigned", [None, 0.25])
def test_a_checkpoint_says_whether_a_rate_was_assigned(assigned, one_rank):
    p = torch.nn.Parameter(torch.ones(1))
    optimizer = DistributedFusedLAMB([p], lr=0.5)
    if assigned:
        optimizer._lr = torch.tensor([assigned])
    saved = optimizer.state_dict()
    optimizer._lr.fill_(8)
    optimizer.load_state_dict(saved)
    p.grad = torch.ones(1)
    optimizer.step()
    assert p.item() == pytest.approx(1 - (assigned or 0.5))


def test_every_entry_of_the_state_is_a_dict(one_rank):
    optimizer = DistributedFusedLAMB([torch.nn.Parameter(torch.ones(1))])
    optimizer.step()
    assert [type(entry) for entry in optimizer.state.values()] == [dict] * 2


def test_parameters_may_move_into_its_buffer_as_in_mlperfs_bert(one_rank, device):
    model, whole = (Branches(seed).to(device).half() for seed in (1, 0))
    for each in (model, whole):
        each.gain.requires_grad_(False)
    optimizer, offset = sharded(model.parameters()), 0
    assert list(map(id, optimizer._model_params)) == list(map(id, model.parameters()))[1:]
    buffer = optimizer._new_params
    assert (buffer is optimizer._new_params, buffer.dtype, buffer.any().item()) == (True, torch.half, False)
    with torch.no_grad():
        for p in optimizer._model_params:
            p.set_(buffer.untyped_storage(), offset, p.shape)
            offset += -(-p.numel() // 64) * 64
    assert len(buffer) == offset
    model.load_state_dict(whole.state_dict())
    assert are_equal(train(model, optimizer, 0, range(2)), train(whole, sharded(whole.parameters()), 0, range(2)))
    assert torch.equal(buffer[:49].view(7, 7), whole.middle.weight)
