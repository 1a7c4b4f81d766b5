"""Loss scaling, skipped steps and master weights."""

import copy
import itertools
import math
import pickle
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from apex import amp
from apex._runtime import gate
from apex._runtime.torch_private import gpus_in_use
from apex.optimizers import FusedAdam, FusedSGD
from apex.parallel.LARC import LARC
from support import assert_close, no_host_sync
from support.amp import backward, loss_of, make_model, train
from support.optimizers import OPTIMIZERS, are_equal, copies

MAKERS = {name: declaration.make for name, declaration in OPTIMIZERS.items()} | {
    "larc": lambda p: LARC(FusedSGD(p, lr=0.1, momentum=0.9)),
    "torch-adam": lambda p: torch.optim.Adam(p, fused=True),
    "torch-sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, fused=True),
}


def start(device, make=lambda p: torch.optim.SGD(p, lr=0.5), level="O2", **options):
    model = make_model(device)
    return amp.initialize(model, make(model.parameters()), opt_level=level, **options)


def single(device, level="O2", make=lambda p: torch.optim.SGD(p, lr=1.0), **options):
    """A weight of zeros whose gradient is the input."""
    model = nn.Linear(1, 1, bias=False).to(device)
    nn.init.zeros_(model.weight)
    model, optimizer = amp.initialize(model, make(model.parameters()), opt_level=level, **options)
    return model, optimizer, lambda slope: model(torch.full((1,), slope, device=device)).sum()


@pytest.mark.parametrize("name", MAKERS)
def test_a_skip_on_the_device_is_as_if_the_step_had_not_been(name, device, monkeypatch, capsys):
    def run(seeds, overflow):
        model = nn.Sequential(nn.Linear(6, 3)).to(device)
        model[0].weight.data.fill_(0.25), model[0].bias.data.fill_(0.5)
        options = {"min_loss_scale": 256.0, "max_loss_scale": 256.0}
        model, optimizer = amp.initialize(model, MAKERS[name](model.parameters()), opt_level="O2", **options)
        return train(model, optimizer, seeds, overflow), optimizer.state_dict()["param_groups"][0].get("step")

    monkeypatch.setattr(gate, "is_free_to_read", lambda tensor: False)
    (got, count), (want, wanted_count) = run(range(4), overflow=(0, 2)), run([1, 3], ())
    assert are_equal(got, want)
    assert count == wanted_count and type(count) is type(wanted_count)
    amp.state_dict()
    assert capsys.readouterr().out.count("Skipping step, loss scaler 0 reducing loss scale to 256.0") == 2


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", [name for name in MAKERS if name not in ("sgd-damped", "torch-sgd")])
def test_no_host_sync_even_at_an_overflow(name, level, gpu, capsys):
    model, optimizer = start(gpu, MAKERS[name], level)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    with no_host_sync():
        train(model, optimizer, range(3), overflow=(1,))
    scheduler.step()
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 32768.0, "unskipped": 1}
    assert capsys.readouterr().out.count("reducing loss scale to 32768.0") == 1


def test_the_update_and_the_copy_to_the_model_are_one_launch(kernel_device, launches):
    model, optimizer, loss = single(kernel_device, make=lambda p: FusedSGD(p, lr=1.0), max_loss_scale=64.0)
    backward(loss(0.25), optimizer)
    launches.clear()
    optimizer.step()
    assert (launches, model.weight.item()) == (["_multi_tensor_apply"], -0.25)


def test_a_whole_step_replays_from_a_cuda_graph(gpu):
    x, results = torch.randn(5, 6, device=gpu), []
    for graphed in (False, True):
        model, optimizer = start(gpu, FusedAdam, verbosity=0)
        factor, graph = torch.ones((), device=gpu), torch.cuda.CUDAGraph()

        def step(model=model, optimizer=optimizer, factor=factor):
            optimizer.zero_grad()
            backward(model(x).square().mean() / 16 * factor, optimizer)
            optimizer.step()

        step()
        if graphed:
            with torch.cuda.graph(graph):
                step()
        for value in (1.0, math.inf, 1.0):
            factor.fill_(value)
            (graph.replay if graphed else step)()
        results.append((copies(model.parameters()), amp.state_dict(), int(optimizer.param_groups[0]["step"])))
    assert are_equal(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]


def test_a_loss_that_is_always_nan_is_skipped_and_warns_once():
    model, optimizer, loss = single("cpu", verbosity=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(1200):
            backward(loss(math.nan), optimizer)
            optimizer.step()
    assert ["loss itself is not finite" in str(warning.message) for warning in caught] == [True]
    assert (model.weight.item(), amp._amp_state.loss_scalers[0].loss_scale()) == (0, 2.0**-24)


@pytest.mark.parametrize("level", ["O0", "O2", "O3"])
@pytest.mark.parametrize("delays", list(itertools.product([False, True], repeat=3)))
def test_delayed_and_ordinary_blocks_sum_in_any_order(level, delays, device):
    model, optimizer, loss = single(device, level, loss_scale="dynamic", num_losses=2, verbosity=0)
    amp.load_state_dict({f"loss_scaler{i}": {"loss_scale": 4.0 * 8**i, "unskipped": 1999} for i in range(2)})
    for i, delay in enumerate(delays):
        backward(loss(2.0**i), optimizer, loss_id=i % 2, delay_unscale=delay)
    optimizer.step()
    assert model.weight.item() == -7


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_an_overflow_counts_once_without_zero_grad(level, device):
    model, optimizer, loss = single(device, level, loss_scale="dynamic")
    for slope in (math.inf, 0.25):
        backward(loss(slope), optimizer)
        optimizer.step()
    assert (model.weight.item(), amp.state_dict()["loss_scaler0"]["loss_scale"]) == (-0.25, 32768.0)


def test_earlier_float32_gradients_stay_in_view_for_ddp(device):
    model, optimizer, loss = single(device, "O0", loss_scale=4.0)
    backward(loss(1.0), optimizer)
    with amp.scale_loss(loss(2.0), optimizer) as scaled:
        scaled.backward()
        assert model.weight.grad.item() == 12
    assert model.weight.grad.item() == 3


def test_an_exception_in_the_block_leaves_gradients_unscaled():
    model, optimizer, loss = single("cpu", "O0", loss_scale=4.0)
    with pytest.raises(KeyError), amp.scale_loss(loss(1.0), optimizer) as scaled:
        scaled.backward()
        raise KeyError
    assert model.weight.grad.item() == 1


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_sparse_gradients_are_unscaled_summed_and_checked(level, device):
    model = nn.Embedding(4, 2, sparse=True).to(device)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    amp.initialize(model, optimizer, opt_level=level, loss_scale="dynamic", max_loss_scale=64.0)
    for factors in ([math.inf], [1.0, 0.5]):
        optimizer.zero_grad()
        for factor in factors:
            backward(model(torch.tensor([1, 1], device=device)).sum() * factor, optimizer)
        optimizer.step()
    assert model.weight[:, 0].tolist() == [0, -3, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_are_unscaled(dtype, device):
    weight = torch.ones(2, device=device, dtype=dtype, requires_grad=True)
    _, optimizer = amp.initialize(nn.Identity(), torch.optim.SGD([weight], lr=1.0), opt_level="O0", loss_scale=8.0)
    for _ in range(2):
        backward(weight.abs().sum(), optimizer)
    assert weight.grad.tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradients_with_a_graph_can_be_differentiated_again():
    model, optimizer, _ = single("cpu", "O0", loss_scale="dynamic")
    with amp.scale_loss(model.weight.square().sum(), optimizer) as scaled:
        scaled.backward(create_graph=True)
    assert torch.autograd.grad(model.weight.grad.sum(), model.weight)[0].item() == 2


def test_gradients_left_by_another_models_loss_vanish_at_zero_grad(device):
    models = [nn.Linear(1, 1, bias=False).to(device) for _ in range(2)]
    optimizers = [FusedSGD(model.parameters(), lr=1.0) for model in models]
    amp.initialize(models, optimizers, opt_level="O2", loss_scale=4.0)
    x = torch.ones(1, device=device)
    backward(models[1](models[0](x)).sum(), optimizers[0])
    optimizers[1].zero_grad()
    backward(models[1](x).sum(), optimizers[1])
    assert next(amp.master_params(optimizers[1])).grad.item() == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("when", ["before", "after"])
def test_schedulers_do_not_warn_even_if_the_first_step_is_skipped(when):
    model = make_model("cpu")
    optimizer = FusedAdam(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if when == "before" else None
    amp.initialize(model, optimizer, opt_level="O2")
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train(model, optimizer, [0], overflow=(0,))
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_initializing_again_trains_as_in_a_fresh_process(level, device):
    assert are_equal(*(train(*start(device, level=level), range(3), overflow=(1,)) for _ in range(2)))


def test_step_and_add_param_group_before_any_backward():
    model = make_model("cpu")
    _, optimizer = amp.initialize(model, torch.optim.Adam(model[0].parameters()), opt_level="O2")
    before = copies(model.parameters())
    optimizer.step()
    optimizer.add_param_group({"params": model[3].parameters()})
    assert are_equal(model.parameters(), before)
    assert [p.dtype for p in amp.master_params(optimizer)] == [torch.float32] * 4
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": model[0].parameters()})


def test_a_parameter_unfrozen_later_gets_a_master():
    model = make_model("cpu").requires_grad_(False)
    model[0].requires_grad_()
    _, optimizer = amp.initialize(model, torch.optim.Adam(model.parameters()), opt_level="O2")
    train(model, optimizer, [0])
    model.requires_grad_()
    assert all(p.isfinite().all() for p in train(model, optimizer, [1]))
    assert {p.dtype for p in amp.master_params(optimizer)} == {torch.float32}


def test_state_that_exists_carries_over_without_masters():
    model = make_model("cpu")
    _, optimizer = amp.initialize(model, torch.optim.Adagrad(model.parameters(), eps=1e-3), opt_level="O3")
    assert optimizer.state[model[0].weight]["sum"].dtype == torch.float16


def test_weights_edited_mid_run_are_not_undone(device):
    model, optimizer, loss = single(device, make=lambda p: FusedSGD(p, lr=1.0), max_loss_scale=64.0)
    for _ in range(2):
        with torch.no_grad():
            model.weight.fill_(2)
        backward(loss(0.25), optimizer)
        optimizer.step()
    assert model.weight.item() == 1.75


@pytest.mark.parametrize("how", ["hook", "subclass", "wrapper"])
def test_what_others_add_to_a_step_reaches_the_model_and_is_skipped_with_it(how, device):
    def halve(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data.mul_(0.5)

    class Halving(FusedSGD):
        def step(self):
            super().step()
            halve(self)

    def make(params):
        optimizer = (Halving if how == "subclass" else FusedSGD)(params, lr=1.0)
        if how == "hook":
            optimizer.register_step_post_hook(halve)
        elif how == "wrapper":
            optimizer.step = lambda step=optimizer.step: (step(), halve(optimizer))
        return optimizer

    model, optimizer, loss = single(device, make=make)
    for slope in (math.inf, 0.5):
        backward(loss(slope), optimizer)
        optimizer.step()
    assert model.weight.item() == -0.25


@pytest.mark.parametrize("make", [lambda p: torch.optim.SGD(p, lr=1.0), lambda p: FusedSGD(p, lr=1.0)])
def test_an_overflow_inside_a_closure_skips_that_step(make, device):
    model, optimizer, loss = single(device, make=make)
    for slope in (math.inf, 0.25):
        assert optimizer.step(lambda slope=slope: backward(loss(slope), optimizer) or slope) == slope
    assert model.weight.item() == -0.25


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_lbfgs(level):
    model, optimizer, _ = single("cpu", level, lambda p: torch.optim.LBFGS(p, lr=0.5), max_loss_scale=64.0)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(torch.ones(1)), torch.full((1,), 3.0))
        backward(loss, optimizer)
        return loss

    optimizer.step(closure)
    assert_close(model.weight, torch.full((1, 1), 3.0), roundings=2, dtype=torch.float16)


@pytest.mark.parametrize("make", [FusedAdam, torch.optim.Adam])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_model_and_its_optimizer_copied_together_go_on_training(make, duplicate):
    model, optimizer = start("cpu", make)
    train(model, optimizer, [0])
    other = duplicate((model, optimizer))
    assert type(other[1]) is make
    assert are_equal(train(model, optimizer, [1, 2]), train(*other, [1, 2]))


def test_misuse_is_named():
    model, optimizer = start("cpu")
    with pytest.raises(IndexError, match="num_losses=1"):
        backward(loss_of(model), optimizer, loss_id=1)
    with pytest.raises(RuntimeError, match=r"not passed to amp\.initialize"):
        backward(loss_of(model), torch.optim.SGD(model.parameters(), lr=0.1))
    with pytest.raises(TypeError, match="loss is a tuple"):
        backward((loss_of(model),), optimizer)


def test_checkpoints_are_harmless_when_disabled():
    amp.initialize(nn.Identity(), enabled=False)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 1}})
    assert amp.state_dict() == {}


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("gpus", [1, 2])
def test_backward_stays_on_the_callers_thread_with_one_gpu(level, gpus, device, monkeypatch):
    monkeypatch.setattr("apex._runtime.backward_thread.gpus_in_use", lambda: gpus)
    model, optimizer, loss = single(device, level, verbosity=0)
    threads = []
    model.weight.register_hook(lambda _: threads.append(threading.get_ident()))
    with pytest.raises(ZeroDivisionError), amp.scale_loss(loss(0.25), optimizer) as scaled:
        assert torch.autograd.is_multithreading_enabled() == (gpus == 2)
        scaled.backward()
        raise ZeroDivisionError
    assert torch.autograd.is_multithreading_enabled()
    assert (threads == [threading.get_ident()]) == (gpus == 1 or device.type == "cpu")


def test_gpus_in_use_are_counted(device):
    torch.ones(1, device=device)
    assert (device.type == "cuda") <= gpus_in_use() <= torch.cuda.device_count()
