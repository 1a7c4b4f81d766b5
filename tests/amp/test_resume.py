"""An O2 run resumes bit for bit, whatever is loaded first."""

import io
import itertools

import pytest
import torch
import torch.distributed as dist

from apex import amp
from apex.optimizers import FusedAdam, FusedNovoGrad
from support.amp import make_model, train
from support.optimizers import are_equal

kinds = pytest.mark.parametrize("kind", [torch.optim.Adam, FusedAdam, FusedNovoGrad])


def saved_run(device, kind):
    """The run, its checkpoint after three steps, and its weights after five."""
    model = make_model(device)
    model, optimizer = amp.initialize(model, kind(model.parameters(), lr=0.01), opt_level="O2")
    train(model, optimizer, range(3), overflow=(1,))
    torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    return model, optimizer, saved, train(model, optimizer, [3, 4])


@kinds
@pytest.mark.parametrize("order", list(itertools.permutations(["initialize", "model", "optimizer"])), ids="-".join)
def test_in_any_order(kind, order, device):
    *_, saved, want = saved_run(device, kind)
    model = make_model(device, seed=1)
    optimizer = kind(model.parameters())
    actions = {
        "initialize": lambda: amp.initialize(model, optimizer, opt_level="O2"),
        "model": lambda: model.load_state_dict(saved[0]),
        "optimizer": lambda: optimizer.load_state_dict(saved[1]),
    }
    for action in order:
        actions[action]()
    amp.load_state_dict(saved[2])
    assert are_equal(train(model, optimizer, [3, 4]), want)
    assert "master_params" not in optimizer.param_groups[0]


@kinds
@pytest.mark.parametrize("model_first", [False, True])
def test_rolling_back_mid_run(kind, model_first, device):
    model, optimizer, saved, want = saved_run(device, kind)
    for target, state in [(model, saved[0]), (optimizer, saved[1])][:: 1 if model_first else -1]:
        target.load_state_dict(state)
    amp.load_state_dict(saved[2])
    assert are_equal(train(model, optimizer, [3, 4]), want)


def test_with_a_scheduler_inside_ddp():
    def build(seed):
        model = make_model("cpu", seed)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        amp.initialize(model, optimizer, opt_level="O2")
        return torch.nn.parallel.DistributedDataParallel(model), optimizer, scheduler

    def run(model, optimizer, scheduler, seeds):
        return [(train(model, optimizer, [seed]), scheduler.step())[0] for seed in seeds][-1]

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parts = build(0)
        run(*parts, range(2))
        torch.save([part.state_dict() for part in (*parts, amp)], file := io.BytesIO())
        want = run(*parts, [2, 3])
        parts = build(1)
        for part, state in zip((*parts, amp), torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
            part.load_state_dict(state)
        assert are_equal(run(*parts, [2, 3]), want)
    finally:
        dist.destroy_process_group()


def test_masters_of_another_model_change_nothing():
    _, optimizer, saved, want = saved_run("cpu", torch.optim.Adam)
    saved[1]["param_groups"][0]["master_params"][0] = torch.ones(2)
    with pytest.raises(ValueError, match="another model"):
        optimizer.load_state_dict(saved[1])
    assert are_equal(amp.master_params(optimizer), want[: len(want) // 2])
    assert next(iter(optimizer.state.values()))["step"] == 4


def test_amps_own_state_can_be_loaded_before_initialize():
    saved = {"loss_scaler0": {"loss_scale": 8.0, "unskipped": 3}}
    amp.load_state_dict(saved)
    amp.initialize(make_model("cpu"), opt_level="O2")
    assert amp.state_dict() == saved


def test_masters_of_another_model_loaded_early_stop_initialize_before_it_casts():
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.param_groups[0]["master_params"] = [torch.ones(1, 3), torch.ones(1)]  # as a load leaves them
    with pytest.raises(ValueError, match="another model"):
        amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    assert model.weight.dtype == torch.float32 and not hasattr(optimizer, "_amp_stash")


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("entry", [{"loss_scale": float("nan"), "unskipped": 0}, {"loss_scale": 2.0}, 2.0])
def test_a_damaged_scaler_is_refused_and_changes_no_other(entry, is_early):
    def initialize():
        amp.initialize(torch.nn.Linear(1, 1), opt_level="O2", num_losses=2, verbosity=0)

    if not is_early:
        initialize()
    with pytest.raises(ValueError, match="loss_scaler1 is"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}, "loss_scaler1": entry})
    if is_early:
        initialize()
    assert [scaler["loss_scale"] for scaler in amp.state_dict().values()] == [65536.0] * 2
