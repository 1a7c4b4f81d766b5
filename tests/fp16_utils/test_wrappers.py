"""The three FP16_Optimizers, and master weights by hand."""

import io
import itertools
import math

import pytest
import torch
from torch import nn

from apex import amp, fp16_utils, optimizers
from apex.amp.scaler import LossScaler
from apex.contrib import optimizers as contrib
from support import assert_close, no_host_sync
from support.optimizers import are_equal, copies

WRAPPERS = {"general": fp16_utils.FP16_Optimizer, "flat": optimizers.FP16_Optimizer, "contrib": contrib.FP16_Optimizer}
every_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=list(WRAPPERS))
SMALL_START = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 64.0}, "verbose": False}


def make_params(device):
    """float16, float32, bfloat16 and channels-last, all ones."""
    params = [torch.ones(3, device=device, dtype=dtype) for dtype in (torch.float16, torch.float32, torch.bfloat16)]
    params.append(torch.ones(2, 3, 2, 2, device=device).half().contiguous(memory_format=torch.channels_last))
    return [p.requires_grad_() for p in params]


def loss_of(params, slope=0.25):
    ramps = [torch.arange(1, p.numel() + 1, device=p.device).view(p.shape) / 4 for p in params]
    return sum((p * ramp).sum() for p, ramp in zip(params, ramps)) * slope


def train(optimizer, params, slopes):
    for slope in slopes:
        optimizer.zero_grad()
        optimizer.backward(loss_of(params, slope))
        optimizer.step()
    return copies(params)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@every_wrapper
@pytest.mark.parametrize("inner", [torch.optim.SGD, optimizers.FusedSGD, contrib.FusedSGD])
def test_any_inner_optimizer_on_mixed_frozen_and_unused_parameters(wrapper, inner, device):
    params, idle = make_params(device), make_params(device)[:2]
    idle[0].requires_grad_(False)
    optimizer = wrapper(inner(idle + params[:2], lr=0.5, weight_decay=0.5), **SMALL_START)
    optimizer.add_param_group({"params": params[2:]})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for p in train(optimizer, params, [math.inf, 0.25]):
        assert torch.equal(p.flatten().float().cpu(), 0.75 - torch.arange(1, p.numel() + 1) / 32)
    assert all((p == 1).all() for p in idle)
    assert scheduler.get_last_lr() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("writer", "reader"), [("general", "general"), *itertools.product(["flat", "contrib"], repeat=2)]
)
@pytest.mark.parametrize("model_first", [False, True])
def test_resuming_is_exact_in_either_layout_and_order(writer, reader, model_first, device):
    def build(name):
        params = make_params(device)[:2]
        return WRAPPERS[name](contrib.FusedAdam(params, lr=0.01), **SMALL_START), params

    source, params = build(writer)
    weights, saved = train(source, params, [0.5, math.inf, -0.25]), through_a_file(source.state_dict())
    target, others = build(reader)
    for action in ("model", "optimizer")[:: 1 if model_first else -1]:
        if action == "optimizer":
            target.load_state_dict(saved)
        else:
            with torch.no_grad():
                torch._foreach_copy_(others, weights)
    assert are_equal(train(target, others, [0.125, 1.0]), train(source, params, [0.125, 1.0]))


@every_wrapper
def test_a_checkpoint_of_other_shapes_changes_nothing(wrapper):
    mine, theirs = (wrapper(contrib.FusedAdam(make_params("cpu")[i : i + 1]), **SMALL_START) for i in (0, 3))
    theirs.param_groups[0]["lr"] = 5.0
    with pytest.raises(ValueError, match="master"):
        mine.load_state_dict(theirs.state_dict())
    assert mine.param_groups[0]["lr"] == 1e-3


@every_wrapper
def test_no_host_sync_with_our_optimizers(wrapper, gpu):
    params = make_params(gpu)
    optimizer = wrapper(optimizers.FusedAdam(params, lr=0.25, max_grad_norm=1.0), **SMALL_START)
    with no_host_sync():
        train(optimizer, params, [math.inf, 0.25])
    assert_close(params[1], torch.full((3,), 0.75))


def test_gradients_sum_across_updates_and_changes_of_scale(device):
    params = make_params(device)[:2]
    options = {"init_scale": 4.0, "scale_window": 1, "scale_factor": 4.0}
    optimizer = fp16_utils.FP16_Optimizer(torch.optim.SGD(params, lr=1.0), 1.0, True, options)
    for update in (True, False, True):
        optimizer.backward(sum(p.sum() for p in params), update)
    optimizer.update_master_grads()
    assert [grad.tolist() for grad in optimizer.inspect_master_grad_data()[0]] == [[3.0] * 3] * 2
    assert optimizer.loss_scale == 256


def test_a_closure_that_always_overflows_raises_and_an_old_overflow_blocks_nothing():
    params = make_params("cpu")[:1]
    optimizer = fp16_utils.FP16_Optimizer(torch.optim.SGD(params, lr=1.0), **SMALL_START)

    def closure(slope):
        optimizer.zero_grad()
        optimizer.backward(loss_of(params, slope))

    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="times in a row"):
        optimizer.step(lambda: closure(math.nan))
    optimizer.loss_scale = 8.0
    optimizer.step(lambda: closure(1.0))
    assert params[0].tolist() == [0.75, 0.5, 0.25]


def test_scalers_of_nvidia_apex_and_of_2018_load():
    optimizer = fp16_utils.FP16_Optimizer(torch.optim.SGD(make_params("cpu"), lr=1.0), **SMALL_START)
    nvidias = LossScaler.__new__(LossScaler)
    nvidias.__setstate__(
        {"dynamic": True, "_loss_scale": 128.0, "_unskipped": 7, "_scale_seq_len": 50, "_min_loss_scale": None}
        | {"_max_loss_scale": 2.0**24, "_has_overflow": False, "_overflow_buf": torch.zeros(1, dtype=torch.int32)}
    )
    for scaler in (nvidias, fp16_utils.DynamicLossScaler(128.0, 2.0, 50)):
        optimizer.load_state_dict(through_a_file({**optimizer.state_dict(), "loss_scaler": scaler}))
        assert (optimizer.loss_scaler.cur_scale, optimizer.loss_scaler._scale_seq_len) == (128.0, 50)


@pytest.mark.parametrize("wrapper", [optimizers.FP16_Optimizer, contrib.FP16_Optimizer])
def test_a_third_party_optimizer_gets_the_2019_call(wrapper, capsys):
    class Theirs(torch.optim.Optimizer):
        def step(self, closure=None, grads=None, output_params=None, scale=1.0, grad_norms=None):
            assert (type(scale), grad_norms) == (float, [pytest.approx(8 * 3**0.5)])
            master = self.param_groups[0]["params"][0]
            output_params[0][0].data.copy_(master.data.sub_(grads[0][0] / scale))

    p = make_params("cpu")[0]
    optimizer = wrapper(Theirs([p], {}), static_loss_scale=8.0)
    for slope in (1.0, math.inf):
        optimizer.zero_grad()
        optimizer.backward(p.sum() * slope)
        optimizer.step()
    assert p.tolist() == [0.0] * 3
    assert capsys.readouterr().out == "Grad overflow on iteration 1\nUsing static loss scale of 8.0\n"


def test_a_flat_master_takes_mixed_dtypes_and_missing_gradients(device):
    model = nn.ParameterList(make_params(device)[:3])
    params, masters = fp16_utils.prep_param_lists(model, flat_master=True)
    assert masters[0].grad.count_nonzero() == 0
    masters[0].grad.fill_(9)
    params[2].sum().backward()
    fp16_utils.model_grads_to_master_grads(params, masters, flat_master=True)
    assert masters[0].grad.tolist() == [0] * 6 + [1] * 3


def test_fp16_model_leaves_integers_alone_and_takes_keywords():
    model = fp16_utils.FP16Model(nn.EmbeddingBag(4, 2, mode="sum"))
    assert model(torch.tensor([[1, 2]]), per_sample_weights=torch.ones(1, 2)).dtype == torch.float16


def test_finiteness_is_tested_per_element(device):
    assert not fp16_utils.DynamicLossScaler._has_inf_or_nan(torch.full((9,), 3e38, device=device))


@every_wrapper
@pytest.mark.parametrize("first", WRAPPERS.values(), ids=list(WRAPPERS))
def test_wrapping_twice_is_refused_and_the_first_wrapper_still_trains(wrapper, first):
    params = make_params("cpu")[:1]
    optimizer = first(inner := torch.optim.SGD(params, lr=1.0), **SMALL_START)
    for taken in (optimizer, inner):
        with pytest.raises(RuntimeError, match="already an FP16_Optimizer, or inside one"):
            wrapper(taken, **SMALL_START)
        with pytest.raises(RuntimeError, match="does amp's job itself"):
            amp.initialize([], taken, opt_level="O2", verbosity=0)
    optimizer.backward(params[0].sum())
    optimizer.step()
    assert params[0].tolist() == [0, 0, 0]


def test_an_optimizer_that_got_no_masters_can_be_wrapped_again():
    inner = torch.optim.SGD(params := make_params("cpu")[1:2], lr=1.0)
    optimizer = [fp16_utils.FP16_Optimizer(inner, **SMALL_START) for _ in range(2)][-1]
    optimizer.backward(params[0].sum())
    optimizer.step()
    assert params[0].tolist() == [0, 0, 0]


def test_misuse_is_named_and_loses_nothing():
    model = nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    optimizer = fp16_utils.FP16_Optimizer(inner := torch.optim.SGD(model.parameters(), lr=1.0), verbose=False)
    with pytest.raises(TypeError, match="wraps an optimizer, but was given a Linear"):
        fp16_utils.FP16_Optimizer(model)
    with pytest.raises(KeyError, match="not a checkpoint of"):
        optimizer.load_state_dict(inner.state_dict())
    with pytest.raises(KeyError, match="has no 'dynamic_loss_scale'"):
        optimizers.FP16_Optimizer(optimizers.FusedAdam(make_params("cpu"))).load_state_dict(inner.state_dict())
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        fp16_utils.convert_network(model, torch.int8)
    with pytest.raises(ValueError, match="flat_master=True"):
        fp16_utils.model_grads_to_master_grads(*fp16_utils.prep_param_lists(model, flat_master=True))
    with pytest.raises(RuntimeError, match="does amp's job itself"):
        amp.init().scale_loss(model.bias.sum(), optimizer)
    assert model.weight.grad.tolist() == [[1, 1]]
