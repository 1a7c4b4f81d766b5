"""Reading changes nothing, loading replaces everything, and no write to the model or its gradients is missed."""

import copy
import functools
import gc
import math
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from apex import amp, fp16_utils, optimizers
from apex.optimizers import FusedAdam, FusedMixedPrecisionLamb, FusedNovoGrad, FusedSGD
from apex.parallel.LARC import LARC
from support import assert_close
from support.amp import backward, make_model, train
from support.optimizers import are_equal, copies, fill_grads, make_params

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

BF16 = torch.bfloat16
every_level = pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
with_own_masters = pytest.mark.parametrize(
    "make",
    [
        lambda params: FusedAdam(params, lr=1e-3, master_weights=True),
        lambda params: FusedMixedPrecisionLamb(params, lr=1e-3, reduced_precision_dtype=BF16),
    ],
)


def single(device, level="O2", make=lambda p: torch.optim.SGD(p, lr=1.0), count=1, **options):
    """A weight of zeros whose gradient is the slope, in `count` optimizers."""
    model = nn.ParameterList([torch.zeros(1, device=device)])
    made, options = [make(model.parameters()) for _ in range(count)], {"max_loss_scale": 8.0, **options}
    amp.initialize(model, made, opt_level=level, loss_scale="dynamic", verbosity=0, **options)
    return model, made[0] if count == 1 else made, lambda slope: model[0].float().sum() * slope


def steps(optimizer, params, seeds):
    for seed in seeds:
        fill_grads(params, seed)
        optimizer.step()
    return copies(params)


@every_level
@pytest.mark.parametrize("delays", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("listed", ["both", "one each"])
def test_a_parameter_in_two_optimizers_has_one_gradient(level, delays, listed, device):
    model, both, loss = single(device, level, count=2)
    for number, delay in enumerate(delays):
        backward(loss(0.25 * 2**number), both if listed == "both" else both[number], delay_unscale=delay)
    for optimizer in both:
        optimizer.step()
    assert model[0].item() == -1.5


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@every_level
def test_a_parameter_listed_twice_is_unscaled_once(level, device):
    _, optimizer, loss = single(device, level, lambda params: torch.optim.SGD(list(params) * 2, lr=1.0))
    backward(loss(0.25), optimizer)
    assert [p.grad.item() for p in amp.master_params(optimizer)] == [0.25] * 2


def test_two_optimizers_add_up_small_updates_in_one_master(device):
    model, both, loss = single(device, count=2)
    with torch.no_grad():
        model[0].fill_(1)
    for _ in range(16):
        model.zero_grad()
        backward(loss(2.0**-14), both)
        both[0].step(), both[1].step()
    assert model[0].item() == 1 - 2.0**-9


@every_level
@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("then", ["backward", "step", "delayed"])
def test_the_models_zero_grad_drops_a_batch(level, to_none, then, device):
    model, optimizer, loss = single(device, level)
    backward(loss(100.0), optimizer)
    if then == "delayed":
        backward(loss(100.0), optimizer, delay_unscale=True)
    model.zero_grad(to_none)
    if then != "step":
        backward(loss(1.0), optimizer)
    optimizer.step()
    assert model[0].item() == -(then != "step")


def test_the_models_zero_grad_reaches_a_parameter_that_the_last_block_missed(device):
    model = nn.ParameterList([torch.zeros(1, device=device) for _ in range(2)])
    _, optimizer = amp.initialize(model, FusedSGD(model.parameters(), lr=1.0), opt_level="O2", loss_scale=8.0)
    for p in model:
        backward(p.sum(), optimizer)
    model.zero_grad()
    optimizer.step()
    assert [p.item() for p in model] == [0, 0]


def test_clipping_the_models_scaled_gradients_is_not_taken_for_clearing_them(device):
    model, optimizer, loss = single(device)
    backward(loss(1.0), optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    assert model[0].item() == -1


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("make", [lambda p: torch.optim.SGD(p, lr=1.0), lambda p: FusedSGD(p, lr=1.0)])
@pytest.mark.parametrize("saved_when", ["before", "after"])
def test_a_checkpoint_says_whether_the_next_step_is_skipped(level, make, saved_when, device):
    model, optimizer, loss = single(device, level, make)
    before = copy.deepcopy(optimizer.state_dict())
    backward(loss(math.nan), optimizer)
    optimizer.load_state_dict(before if saved_when == "before" else optimizer.state_dict())
    backward(loss(1.0), optimizer)
    optimizer.step()
    assert model[0].item() == -(saved_when == "before")
    assert optimizer.state_dict()["param_groups"][0].keys() == before["param_groups"][0].keys()


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_closure_sees_what_the_optimizer_wrote(wrapped, through_data, device):
    class Uphill(torch.optim.Optimizer):
        def step(self, closure):
            with torch.no_grad():
                master = self.param_groups[0]["params"][0]
                (master.data if through_data else master).fill_(2)
            return closure()

    if wrapped:
        model = nn.ParameterList([torch.zeros(1, device=device).half()])
        optimizer = fp16_utils.FP16_Optimizer(Uphill(model.parameters(), {}), verbose=False)
    else:
        model, optimizer, _ = single(device, make=lambda params: Uphill(params, {}))
    assert optimizer.step(lambda: model[0].item()) == 2


@pytest.mark.parametrize("through_data", [False, True])
def test_an_overflow_after_the_optimizer_has_moved_is_evaluated_again(through_data, device):
    class Sharp(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure):
            (p,) = self.param_groups[0]["params"]
            (p.data if through_data else p).add_(1)
            torch.enable_grad()(closure)()
            p.sub_(1 + p.grad)

    (model, optimizer, loss), slopes = single(device, make=lambda params: Sharp(params, {})), [0.25, math.inf]
    optimizer.step(lambda: backward(loss(slopes.pop()), optimizer))
    assert model[0].item() == -0.25


def test_a_step_inside_the_block_warns():
    _, optimizer, loss = single("cpu")
    with amp.scale_loss(loss(1.0), optimizer) as scaled, pytest.warns(UserWarning, match="inside a scale_loss block"):
        scaled.backward()
        optimizer.step()


@pytest.mark.parametrize("delay", [False, True])
def test_larc_sees_written_weights_and_unscaled_gradients(delay, device):
    model, optimizer, loss = single(device, make=lambda params: LARC(FusedSGD(params, lr=1.0), 0.25, eps=0))
    backward(loss(2.0), optimizer, delay_unscale=delay)
    with torch.no_grad():
        model[0].fill_(4)
    optimizer.step()
    assert model[0].item() == 3


def test_larc_around_a_wrapper_that_hides_its_gradients_warns():
    with pytest.warns(UserWarning, match="Put LARC inside"):
        LARC(optimizers.FP16_Optimizer(FusedSGD(make_params("cpu"), lr=1.0)))


@with_own_masters
def test_weights_written_before_the_first_step_are_kept(make, device):
    optimizer = make(params := make_params(device, BF16))
    getattr(optimizer, "param_groups_master", None)
    params[0].data.fill_(3)
    assert (steps(optimizer, params, [0])[0] == 3).all()


@with_own_masters
def test_reading_while_other_weights_are_swapped_in_changes_nothing(make):
    params = make_params("cpu", BF16)
    others = [nn.Parameter(p) for p in copies(params)]
    read, unread = make(params), make(others)
    for seed in range(12):
        own = steps(read, params, [seed])
        with torch.no_grad():
            torch._foreach_zero_(params)
            shown = getattr(read, "param_groups_master", None) or read.param_groups_full_precision
            assert not shown[0]["params"][0].any()
            read.state_dict()
            torch._foreach_copy_(params, own)
    steps(unread, others, range(12))
    torch.testing.assert_close(read.state_dict()["state"], unread.state_dict()["state"], rtol=0, atol=0)


def test_a_replaced_parameter_is_freed():
    model, optimizer, loss = single("cpu", make=FusedAdam)
    own = FusedAdam(params := make_params("cpu", BF16)[:1], master_weights=True)
    backward(loss(1.0), optimizer)
    optimizer.step(), steps(own, params, [0])
    old = [weakref.ref(model[0]), weakref.ref(params[0])]
    model[0], params[0] = nn.Parameter(torch.zeros(2).half()), nn.Parameter(torch.zeros(2, dtype=BF16))
    for owner, p in ((optimizer, model[0]), (own, params[0])):
        owner.state.clear()
        owner.param_groups[0]["params"][0] = p
    del p
    backward(loss(1.0), optimizer)
    optimizer.step(), steps(own, params, [0])
    gc.collect()
    assert [reference() for reference in old] == [None, None]


def test_novograd_keeps_each_norm_with_its_parameter_when_one_is_removed():
    params = make_params("cpu")
    others = [nn.Parameter(p) for p in copies(params)]
    shrunk, whole = FusedNovoGrad(params), FusedNovoGrad(others)
    steps(shrunk, params, [0])
    del shrunk.state[shrunk.param_groups[0]["params"].pop(0)]
    assert are_equal(steps(shrunk, params, [1])[1:], steps(whole, others, [0, 1])[1:])


def test_a_flat_wrapper_goes_on_training_after_pickle():
    optimizer = optimizers.FP16_Optimizer(FusedSGD([nn.Parameter(torch.zeros(3).half())], lr=1.0))
    optimizer = pickle.loads(pickle.dumps(optimizer))
    ((p,),) = optimizer.fp16_groups
    optimizer.backward(p.sum())
    optimizer.step()
    assert p.tolist() == [-1] * 3


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"master_weights": True}, {"store_param_remainders": True}, {"master_weights": True, "capturable": True}],
)
def test_pytorchs_state_dict_functions_resume_exactly(flatten, options, device):
    def build():
        model = nn.Linear(16, 16, device=device, dtype=BF16)
        return model, FusedAdam(model.parameters(), lr=1e-3, **options)

    run, resumed, how = build(), build(), StateDictOptions(flatten_optimizer_state_dict=flatten)
    steps(run[1], list(run[0].parameters()), range(7))
    weights, state = copy.deepcopy(get_state_dict(*run, options=how))
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state, options=how)
    assert are_equal(*(steps(optimizer, list(model.parameters()), range(7)) for model, optimizer in (run, resumed)))


@pytest.mark.parametrize(
    "make", [lambda p: FusedAdam(p, lr=0.1, capturable=True), lambda p: FusedMixedPrecisionLamb(p, lr=0.1)]
)
def test_get_state_dict_leaves_a_fresh_optimizer_its_rate(make, device):
    model = nn.Linear(2, 2, device=device)
    optimizer = make(model.parameters())
    get_state_dict(model, optimizer)
    assert_close(optimizer.param_groups[0]["lr"], torch.tensor(0.1))


@pytest.mark.parametrize("kind", [FusedAdam, torch.optim.Adam])
def test_a_distributed_checkpoint_under_o2_names_the_masters(kind, tmp_path):
    def build(seed):
        model = make_model("cpu", seed)
        model, optimizer = amp.initialize(model, kind(model.parameters(), lr=0.01), opt_level="O2", loss_scale=8.0)
        masters = nn.ParameterList(amp.master_params(optimizer))
        return model, optimizer, masters

    model, optimizer, masters = build(0)
    train(model, optimizer, range(3))
    dcp.save(
        {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(masters, optimizer)}, checkpoint_id=tmp_path
    )
    want = train(model, optimizer, [3, 4])
    model, optimizer, masters = build(1)
    saved = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(masters, optimizer)}
    dcp.load(saved, checkpoint_id=tmp_path)
    model.load_state_dict(saved["model"])
    set_optimizer_state_dict(masters, optimizer, saved["optimizer"])
    assert are_equal(train(model, optimizer, [3, 4]), want)


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_unscaling_through_a_proxy_is_refused_and_changes_nothing():
    class Proxy:
        def __getattr__(self, name):
            return getattr(optimizer, name)

    optimizer, scaler, proxy = (
        FusedAdam(params := make_params("cpu"), capturable=True),
        torch.amp.GradScaler("cpu"),
        Proxy(),
    )
    scaler.scale(params[0].sum()).backward()
    scaler.unscale_(proxy)
    with pytest.raises(RuntimeError, match="Pass the optimizer itself"):
        scaler.step(proxy)
    assert not optimizer.state


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("order", ["first overflows", "second overflows", "in turn"])
def test_an_overflow_in_a_shared_parameter_makes_every_holder_skip(level, order, device):
    model, (first, second), loss = single(device, level, count=2)
    backward(loss(1.0 if order == "second overflows" else math.inf), first)
    if order == "in turn":
        first.step()
    backward(loss(math.inf if order == "second overflows" else 1.0), second)
    second.step()
    if order != "in turn":
        first.step()
    assert model[0].item() == 0


def test_optimizers_of_two_initialize_calls_unscale_a_shared_parameter_once():
    model, first, loss = single("cpu", "O1")
    _, second = amp.initialize(model, torch.optim.SGD(model.parameters(), lr=1.0), opt_level="O1", verbosity=0)
    backward(loss(0.25), [first, second])
    assert model[0].grad.item() == 0.25


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_gradient_given_to_a_master_outlasts_the_models_zero_grad(to_none, in_place, device):
    model, optimizer, loss = single(device)
    backward(loss(1.0), optimizer)
    model.zero_grad(to_none)
    (master,) = amp.master_params(optimizer)
    master.grad = master.grad.fill_(2) if in_place else torch.full_like(master, 2)
    optimizer.step()
    assert model[0].item() == -2


def test_a_batch_that_was_clipped_and_then_dropped_is_gone(device):
    model, optimizer, loss = single(device)
    backward(loss(100.0), optimizer)
    nn.utils.clip_grad_norm_(amp.master_params(optimizer), 50.0)
    model.zero_grad()
    backward(loss(1.0), optimizer)
    optimizer.step()
    assert model[0].item() == -1


def test_sparse_gradients_are_dropped_and_stay_sparse():
    model = nn.ModuleList(nn.Embedding.from_pretrained(torch.zeros(2, 1), False, sparse=True) for _ in range(2))
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), lr=1.0), opt_level="O2", loss_scale=8.0)
    for number, row in ((0, 0), (1, 0), (0, 1)):
        if row:
            assert model[0].weight.grad.is_sparse
            model.zero_grad(set_to_none=False)
        backward(model[number](torch.tensor([row])).sum(), optimizer)
    optimizer.step()
    assert [layer.weight.flatten().tolist() for layer in model] == [[0, -1], [0, 0]]


@with_own_masters
def test_zeroing_every_tensor_of_the_state_leaves_the_weights(make):
    optimizer = make(params := make_params("cpu", BF16))
    before = steps(optimizer, params, [0])
    for entry in optimizer.state.values():
        torch._foreach_zero_(list(entry.values()))
    for got, want in zip(steps(optimizer, params, [1]), before):
        assert_close(got, want)


def test_masters_that_are_asked_for_early_can_be_written_and_saved_but_are_no_state_yet():
    optimizer = FusedAdam([p := nn.Parameter(torch.ones(1, dtype=BF16))], lr=0.0, master_weights=True)
    optimizer.param_groups_master[0]["params"][0].fill_(1 + 2**-12)
    assert not optimizer.state
    assert optimizer.state_dict()["state"][0]["master_param"].item() == 1 + 2**-12
    steps(optimizer, [p], [0])
    assert optimizer.state[p]["master_param"].item() == 1 + 2**-12


def test_masters_resume_through_a_wrapper_with_keys_of_its_own():
    class Renaming(torch.optim.SGD):
        def state_dict(self):
            return {"param_groups": super().state_dict()["param_groups"]}

        def load_state_dict(self, saved):
            super().load_state_dict({**saved, "state": {}})

    _, optimizer, _ = single("cpu", make=Renaming)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["master_params"] = [torch.full((1,), 1e-9)]
    optimizer.load_state_dict(saved)
    assert next(amp.master_params(optimizer)).item() == pytest.approx(1e-9)


@pytest.mark.parametrize("how", ["borrowed signature", "hook that replaces the arguments"])
def test_the_context_reaches_only_our_own_step(how, device, monkeypatch):
    class Documented(FusedSGD):
        @functools.wraps(FusedSGD.step)
        def step(self):
            return super().step()

    monkeypatch.setattr("apex._runtime.gate.is_free_to_read", lambda tensor: False)
    model, optimizer, loss = single(
        device, make=functools.partial(Documented if "signature" in how else FusedSGD, lr=1)
    )
    if "hook" in how:
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {}))
    for slope in (math.inf, 0.25):
        backward(loss(slope), optimizer)
        optimizer.step()
    assert model[0].item() == -0.25


def test_a_step_in_inference_mode_leaves_nothing_that_a_later_one_cannot_write():
    model, optimizer, loss = single("cpu")
    for is_inference in (True, False):
        backward(loss(0.25), optimizer)
        with torch.inference_mode(is_inference):
            optimizer.step()
    assert model[0].item() == -0.5
