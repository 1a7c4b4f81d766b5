"""O1."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.normalization import FusedLayerNorm
from support import assert_close
from support.amp import backward, loss_of, make_model, train
from support.optimizers import are_equal


def start(device):
    model = make_model(device)
    return amp.initialize(model, torch.optim.SGD(model.parameters(), lr=0.5), verbosity=0)


def product_dtype(device):
    return (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).dtype


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0].t() @ grad


def test_training_tracks_float32(device):
    plain = make_model(device)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for seed in range(4):
        optimizer.zero_grad()
        loss_of(plain, seed).backward()
        optimizer.step()
    for got, want in zip(train(*start(device), range(4)), plain.parameters()):
        assert_close(got, want, roundings=4, dtype=torch.float16)


def test_no_stale_copy_of_an_edited_weight(device):
    model, optimizer = start(device)
    with torch.no_grad():
        loss_of(model)
        for p in model[3].parameters():
            p.zero_()
    loss = loss_of(model)
    backward(loss, optimizer)
    assert loss == 0
    assert all(p.grad is not None for p in model.parameters())


def test_linear_then_fused_layer_norm(device):
    model = amp.initialize(nn.Sequential(nn.Linear(6, 8), FusedLayerNorm(8)).to(device))
    loss_of(model).backward()
    assert model[1].weight.grad.dtype == torch.float32


@pytest.mark.parametrize("multiply", [torch.mm, Product.apply])
@pytest.mark.parametrize("how", ["backward", "grad"])
def test_a_float32_region_has_a_float32_backward_outside_scale_loss_too(multiply, how, device):
    start(device)
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    with amp.disable_casts():
        loss = multiply(torch.full((2, 2), 1e6, device=device), weight).sum()
    grad = torch.autograd.grad(loss, weight)[0] if how == "grad" else (loss.backward(), weight.grad)[1]
    assert grad.unique().tolist() == [2e6]
    assert product_dtype(device) == torch.float16


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant, device):
    model, optimizer = start(device)
    x, found = torch.randn(5, 6, device=device, requires_grad=True), []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        optimizer.zero_grad()
        backward(forward(x).float().mean() / 16, optimizer)
        found.append([p.grad for p in model.parameters()])
    assert are_equal(*found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_binary_cross_entropy_is_computed_in_float32(dtype, device):
    p, target = torch.full((3,), 0.25, device=device, dtype=dtype, requires_grad=True), torch.ones(3, device=device)
    start(device)
    loss = nn.BCELoss(torch.ones_like(p, requires_grad=False), reduction="sum")(p, target)
    loss.backward()
    assert loss.dtype == torch.float32
    assert p.grad.tolist() == [-4.0] * 3


def test_a_gpu_run_leaves_the_cpu_in_float32(gpu):
    start(gpu)
    assert nn.Linear(2, 2)(torch.ones(2)).dtype == torch.float32
    assert amp.half_function(lambda x: x.dtype)(torch.ones(2)) == torch.float32


def test_a_callers_thread_casts_in_the_model_unless_it_disables_casts(device):
    model, _ = start(device)
    x = torch.ones(2, 6, device=device)

    def work():
        with amp.disable_casts():
            paused = model(x).dtype
        return model(x).dtype, paused, amp.half_function(lambda x: x.dtype)(x)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (torch.float16, torch.float32, torch.float16)


def test_disable_casts_nests_survives_exceptions_and_a_callers_autocast_is_obeyed(device):
    model, _ = start(device)
    with pytest.raises(KeyError), amp.disable_casts():
        with amp.disable_casts():
            pass
        assert product_dtype(device) == torch.float32
        raise KeyError
    with torch.autocast(device.type, enabled=False):
        assert model(torch.ones(2, 6, device=device)).dtype == torch.float32
    assert product_dtype(device) == torch.float16


def test_a_later_call_undoes_every_patch(device):
    def snapshot():
        return torch.autograd._engine_run_backward, dict(vars(torch.autograd.function.BackwardCFunction)), F.relu

    before = snapshot()
    amp.register_float_function(F, "relu")
    start(device)
    assert snapshot() != before
    amp.initialize(nn.Identity(), enabled=False)
    assert snapshot() == before
    assert (product_dtype(device), torch.is_autocast_cache_enabled()) == (torch.float32, True)


def test_registration_after_initialize_and_of_static_methods(device):
    class Library:
        @staticmethod
        def probe(x):
            return x.dtype

    start(device)
    amp.register_half_function(Library, "probe")
    assert Library().probe(torch.ones(1, device=device)) == torch.float16


def test_names_added_to_the_lists_are_cast(device, monkeypatch):
    lists = amp.lists.functional_overrides
    monkeypatch.setattr(lists, "FP16_FUNCS", [*lists.FP16_FUNCS, "softmax"])
    start(device)
    assert F.softmax(torch.ones(2, device=device), 0).dtype == torch.float16


@pytest.fixture
def old_api_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_the_2018_handle_scales_and_skips(old_api_device, capsys):
    handle, model = amp.init(True, False), make_model(old_api_device)
    optimizer, moved = torch.optim.SGD(model.parameters(), lr=0.5), []
    for factor in (float("inf"), 1.0):
        before = model[0].weight.detach().clone()
        optimizer.zero_grad()
        with handle.scale_loss(loss_of(model) * factor, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        moved.append(not torch.equal(before, model[0].weight))
    assert (moved, handle.has_cache, handle._default_scaler.loss_scale()) == ([False, True], False, 32768.0)
    assert capsys.readouterr().out == "Gradient overflow, skipping update\n"


def test_the_2018_proxy_has_a_scaler_for_each_loss(old_api_device):
    weight = torch.zeros(1, device=old_api_device, requires_grad=True)
    optimizer = amp.init().wrap_optimizer(torch.optim.SGD([weight], lr=1.0), num_loss=2)
    for slopes in ((1.0, float("inf")), (1.0, 2.0)):
        optimizer.zero_grad()
        for slope in slopes:
            with optimizer.scale_loss(weight.sum() * slope) as scaled:
                scaled.backward()
        with pytest.raises(RuntimeError, match="num_loss is 2"):
            optimizer.scale_loss(weight.sum())
        optimizer.step()
    assert [scaler.loss_scale() for scaler in optimizer._loss_scaler] == [65536.0, 32768.0]
    assert weight.item() == -3
    assert optimizer.defaults["lr"] == 1.0
