"""What `apex.optimize` does to the weights' precision and to the optimizer."""

import copy
import functools
import io
import pickle
import warnings

import pytest
import torch
from torch import nn, optim

import apex
from apex import optimizers
from support import assert_close, no_host_sync
from support.optimize import Decoder, tokens

TORCHS = {
    "AdamW": functools.partial(optim.AdamW, lr=1e-2, weight_decay=0.1),
    "Adam": functools.partial(optim.Adam, lr=1e-2, weight_decay=0.1, maximize=True),
    "SGD": functools.partial(optim.SGD, lr=1e-2),
    "SGD with momentum": functools.partial(optim.SGD, lr=1e-2, momentum=0.9, dampening=0.2, maximize=True),
    "amsgrad": functools.partial(optim.AdamW, lr=1e-2, amsgrad=True),
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.5),
    "Adagrad": optim.Adagrad,
}
OURS = {
    name: functools.partial(getattr(optimizers, name), lr=1e-2)
    for name in ("FusedAdam", "FusedLAMB", "FusedSGD", "FusedNovoGrad", "FusedAdagrad", "FusedMixedPrecisionLamb")
}
ALL = TORCHS | OURS


def build(name, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4)).to(device)
    groups = [{"params": list(model[0].parameters())}, {"params": list(model[1].parameters()), "lr": 3e-2}]
    return model, ALL[name](groups)


def train(model, optimizer, steps, clip=None, scheduler=None):
    """With gradients that bfloat16 holds exactly. One parameter sits out every third step."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, p in enumerate(model.parameters()):
            grad = torch.randn(p.shape, generator=generator).bfloat16().to(p)
            p.grad = None if index == 1 and step % 3 == 0 else grad
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
        optimizer.zero_grad(set_to_none=True)


def assert_follows(model, optimizer, plain):
    for got, want in zip(apex.float32_state_dict(model, optimizer).values(), plain.state_dict().values(), strict=True):
        assert got.dtype == torch.float32
        assert_close(got, want, roundings=2)


@pytest.mark.parametrize("clip", [None, 2.0])
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", ALL)
def test_it_follows_the_optimizer_in_float32_from_where_that_was(device, name, precision, clip):
    (model, optimizer), (plain, reference) = build(name, device), build(name, device)
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in (optimizer, reference)]
    before = 2 if clip else 0
    train(model, optimizer, range(before), clip, schedulers[0])
    kind = type(optimizer)
    assert apex.optimize(model, optimizer, precision=precision, clip_grad_norm=clip) == (model, optimizer)
    assert isinstance(optimizer, kind) and type(optimizer).__name__ == kind.__name__
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        train(model, optimizer, range(before, 6), None, schedulers[0])
    train(plain, reference, range(6), clip, schedulers[1])
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16 if precision else torch.float32}
    assert_follows(model, optimizer, plain)


@pytest.mark.parametrize("name", ALL)
def test_the_float32_weights_are_kept_exactly(name):
    model, optimizer = build(name)
    model[0].weight.data[0, :2] = torch.tensor([1 + 2**-8, -1 - 3 * 2**-8])  # ties
    want = copy.deepcopy(model.state_dict())
    for _ in range(2):
        apex.optimize(model, optimizer, precision="bf16")
        torch.testing.assert_close(apex.float32_state_dict(model, optimizer), want, rtol=0, atol=0)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("first", [0, 4])
@pytest.mark.parametrize("way", ["state dicts", "optimizer first", "pickle"])
@pytest.mark.parametrize("name", ["AdamW", "SGD with momentum", "RMSprop", "FusedLAMB"])
def test_resuming_is_exact(device, name, way, first):
    options = {
        "precision": "bf16",
        "clip_grad_norm": 2.0,
        "moments": "bf16" if name in ("AdamW", "FusedLAMB") else "fp32",
    }
    run = apex.optimize(*build(name, device), **options)
    train(*run, range(first))
    if way == "pickle":
        resumed = pickle.loads(pickle.dumps(run))
    else:
        model, optimizer = build(name, device)
        nn.init.normal_(model[0].weight)
        resumed = apex.optimize(model, optimizer, **options)
        for new, old in list(zip(resumed, run))[:: 1 if way == "state dicts" else -1]:
            new.load_state_dict(reloaded(old.state_dict()))
    for each in run, resumed:
        train(*each, range(first, 8))
    torch.testing.assert_close(apex.float32_state_dict(*resumed), apex.float32_state_dict(*run), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_resuming_is_exact_when_the_checkpoint_is_loaded_first(name):
    run, resumed = apex.optimize(*build(name), precision="bf16"), build(name)
    train(*run, range(4))
    for new, old in zip(resumed, run):
        new.load_state_dict(reloaded(old.state_dict()))
    for each in run, apex.optimize(*resumed, precision="bf16"):
        train(*each, range(4, 6))
    torch.testing.assert_close(apex.float32_state_dict(*resumed), apex.float32_state_dict(*run), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_a_weight_that_is_unfrozen_later_has_kept_its_value(name):
    (model, optimizer), (plain, reference) = build(name), build(name)
    model[0].requires_grad_(False)
    apex.optimize(model, optimizer, precision="bf16")[0].requires_grad_(True)
    train(model, optimizer, range(3))
    train(plain, reference, range(3))
    assert_follows(model, optimizer, plain)


def test_a_model_that_makes_float32_tensors_of_its_own(device):
    class Timed(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.arange(4, device=x.device).sin())

    with pytest.warns(UserWarning, match="lose small updates"):
        model = apex.optimize(Timed(4, 4, device=device), precision="bf16")
    optimizer = apex.optimize(model, optim.AdamW(model.parameters()))[1]
    model(torch.randn(2, 4, device=device)).sum().backward()
    optimizer.step()
    assert "param_remainder" in optimizer.state[model.weight]


@pytest.mark.parametrize("name", TORCHS)
def test_pytorchs_checkpoints_go_both_ways(name):
    plain, reference = build(name)
    train(plain, reference, range(4))
    model, optimizer = build(name)
    model.load_state_dict(plain.state_dict())
    apex.optimize(model, optimizer, precision="bf16")
    optimizer.load_state_dict(reloaded(reference.state_dict()))
    train(model, optimizer, range(4, 7))
    train(plain, reference, range(4, 7))
    assert_follows(model, optimizer, plain)
    back, its = build(name)
    back.load_state_dict(apex.float32_state_dict(model, optimizer))
    its.load_state_dict(reloaded(optimizer.state_dict()))
    train(back, its, range(7, 9))
    train(plain, reference, range(7, 9))
    assert_follows(back, its, plain)


def test_each_parameter_has_its_own_count_and_a_skipped_step_has_none(device):
    model, optimizer = apex.optimize(*build("AdamW", device), clip_grad_norm=1.0)
    train(model, optimizer, range(1, 5))
    model[1].bias.grad = torch.full_like(model[1].bias, torch.inf)
    optimizer.step()
    assert [int(optimizer.state[p]["step"]) for p in model.parameters()] == [4, 3, 4, 4]


def test_a_closure_sees_the_weights_that_the_optimizer_tries():
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    model, optimizer = apex.optimize(model, optim.LBFGS(model.parameters(), max_iter=8), precision="bf16")

    def closure():
        optimizer.zero_grad()
        (loss := (model(x).float() - x[:, :1]).square().mean()).backward()
        return loss

    assert optimizer.step(closure) > 100 * closure()


def test_several_optimizers_and_a_group_that_is_added():
    def run(precision):
        model, _ = build("SGD")
        both = [optim.RMSprop(model[0].parameters()), optim.AdamW([model[1].weight])]
        model[1].bias.data = model[1].bias.data.bfloat16().float()
        apex.optimize(model, both, precision=precision)
        both[0].add_param_group({"params": [model[1].bias]})
        for each in both:
            train(model, each, range(3))
        return model, both

    assert_follows(*run("bf16"), run(None)[0])


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_step_hooks_run_once(name):
    (model, optimizer), calls = build(name), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train(*apex.optimize(model, optimizer, precision="bf16"), range(2))
    assert len(calls) == 2


def test_float32_buffers_stay_and_meet_the_weights(device):
    plain, batch = Decoder().to(device), tokens(device=device)
    model = copy.deepcopy(plain)
    model, optimizer = apex.optimize(model, optim.AdamW(model.parameters(), 1e-2), precision="bf16", moments="bf16")
    assert torch.equal(model.angles, plain.angles) and model.angles.dtype == torch.float32
    losses = []
    for _ in range(4):
        losses.append(model(batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(losses[0], plain(batch), dtype=torch.bfloat16)
    assert losses[-1] < 0.8 * losses[0] and optimizer.state[model.head.weight]["exp_avg"].dtype == torch.bfloat16
    assert "float32 masters; bfloat16 moments" in str(apex.explain(model))


def test_floating_inputs_are_cast_for_as_long_as_the_weights_are_bfloat16(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)).to(device)
    apex.optimize(model, optim.SGD(model.parameters()), precision="bf16")
    x = torch.randn(2, 3, 4, 4, device=device)
    assert model(x).dtype == torch.bfloat16 and model[1].running_mean.dtype == torch.float32
    torch.compiler.reset()
    assert torch.compile(model, backend="eager", fullgraph=True)(x).dtype == torch.bfloat16
    assert model.float()(x).dtype == torch.float32


def test_bfloat16_without_an_optimizer_warns():
    with pytest.warns(UserWarning, match="lose small updates"):
        assert apex.optimize(nn.Linear(2, 2), precision="bf16").weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("AdamW", {"precision": "fp16"}, "precision"),
        ("AdamW", {"moments": torch.bfloat16}, "moments"),
        ("AdamW", {"clip_grad_norm": -1}, "clip_grad_norm"),
        ("AdamW", {"skip": ["nothing"]}, "skip"),
        ("SGD", {"moments": "bf16"}, "not for SGD"),
        ("amsgrad", {"moments": "bf16"}, "amsgrad"),
        ("RMSprop", {"moments": "bf16"}, "RMSprop"),
        (None, {"clip_grad_norm": 1.0}, "none was given"),
    ],
)
def test_an_option_that_cannot_be_honoured_changes_nothing(name, options, cause):
    model, optimizer = build(name or "SGD")
    kinds, attributes = (type(model), type(optimizer)), set(vars(optimizer))
    with pytest.raises(ValueError, match=cause):
        apex.optimize(model, optimizer if name else None, **{"precision": "bf16", **options})
    assert (type(model), type(optimizer)) == kinds and set(vars(optimizer)) == attributes
    assert model[0].weight.dtype == torch.float32


def test_sparse_gradients_keep_pytorchs_step():
    model = nn.Embedding(5, 4, sparse=True)
    model, optimizer = apex.optimize(model, optim.SGD(model.parameters(), lr=1.0), precision="bf16")
    before = apex.float32_state_dict(model, optimizer)["weight"]
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert torch.equal(apex.float32_state_dict(model, optimizer)["weight"][1], before[1] - 1)


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_the_model_may_move_to_the_gpu_afterwards(gpu, name):
    (model, optimizer), (plain, reference) = apex.optimize(*build(name), precision="bf16"), build(name)
    train(model.to(gpu), optimizer, range(3))
    train(plain, reference, range(3))
    assert_follows(model, optimizer, plain)


def test_the_step_does_not_wait_and_can_be_captured(gpu):
    model, plain = build("SGD", gpu)[0], build("SGD", gpu)[0]
    optimizer, reference = optim.AdamW(model.parameters(), capturable=True), optim.AdamW(plain.parameters())
    apex.optimize(model, optimizer, precision="bf16", clip_grad_norm=1e3)
    for p in (*model.parameters(), *plain.parameters()):
        p.grad = torch.ones_like(p)
    optimizer.step()
    with no_host_sync():
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(2):
        graph.replay()
    for _ in range(4):
        reference.step()
    assert_follows(model, optimizer, plain)
