import copy
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import apex
from apex._ops.float8 import passes, products
from apex._optimize import float8_rule
from apex.nn import Float8Linear
from support import saved_tensors
from support.float8 import distance, let_every_layer_gain
from support.optimize import WIDTH, Decoder, fused, outcome, tokens

BLOCK = ["k", "mlp.a", "mlp.b", "mlp.c", "out", "q", "v"]


@pytest.fixture
def counted(monkeypatch):
    """The 8-bit products so far."""
    let_every_layer_gain(monkeypatch.setattr)
    monkeypatch.setattr("apex._runtime.replay.PLAIN_CALLS", 1000)
    calls = []
    monkeypatch.setattr(passes, "product", lambda *a: calls.append(a[0].values.dtype) or products.product(*a))
    return calls


def optimized(model, precision="fp8", **options):
    model = copy.deepcopy(model)
    return apex.optimize(model, torch.optim.AdamW(model.parameters(), 3e-3), precision=precision, **options)


def assert_near(ours, plain, run):
    """Each e4m3 rounding errs by 2.7% and each of e5m2 by 5.4%. A gradient passes about ten."""
    (got, got_grads), (want, want_grads) = outcome(ours, run), outcome(plain, run)
    assert got.dtype == want.dtype and got_grads.keys() == want_grads.keys() and 0 < distance(got, want) < 0.1
    errors = {name: distance(got_grads[name], want) for name, want in want_grads.items() if "k.bias" not in name}
    assert max(errors.values()) < 0.25, errors


def test_a_decoder(device, counted):
    model, batch = Decoder().to(device), tokens(device=device)
    ours, plain = optimized(model)[0], optimized(model, "bf16")[0]
    assert_near(ours, plain, lambda model: model(batch))
    assert fused(ours) == fused(plain) | {"fp8": [f"blocks.{i}.{name}" for i in range(2) for name in BLOCK]}
    assert apex.explain(ours).left_alone["head"] == "a head stays in 16 bits"
    # q, k and v share their backward products, and gate and up all three.
    assert len(counted) == 2 * ((3 + 2) + 3 + 6)


class Mlp(nn.Module):
    def __init__(self, form, bias):
        super().__init__()
        self.form, sizes = form, (96 if "first" in form else 48, 48)
        self.a, self.b = (nn.Linear(WIDTH, size, has) for size, has in zip(sizes, bias))
        self.c = nn.Linear(48, WIDTH, bias[0])
        if form == "transposed":
            self.up, self.down = nn.Parameter(torch.randn(WIDTH, 48) / 6), nn.Parameter(torch.randn(48, WIDTH) / 7)

    def forward(self, x):
        if self.form == "transposed":
            return F.gelu(x @ self.up, approximate="tanh") @ self.down
        if self.form == "plain":
            return self.c(F.gelu(self.a(x)))
        gate, up = (self.a(x), self.b(x)) if self.form == "separate" else self.a(x).chunk(2, -1)
        return self.c(gate * F.silu(up) if self.form == "up_first" else F.silu(gate) * up)


@pytest.mark.parametrize("bias", [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize("form", ["plain", "separate", "gate_first", "up_first", "transposed"])
def test_each_form_of_mlp(device, counted, form, bias, monkeypatch):
    model, x = Mlp(form, bias).to(device), torch.randn(3, 23, WIDTH, device=device)
    ours, plain = optimized(model)[0], optimized(model, "bf16")[0]
    assert_near(ours, plain, lambda model: model(x))
    assert len(counted) == 5
    got = outcome(ours, lambda model: model(x))[1]
    monkeypatch.setenv("APEX_BACKEND", "torch")
    # The paths differ in the last bit of bfloat16, which tips one in some dozens of the next roundings.
    assert all(distance(got[name], want) < 0.04 for name, want in outcome(ours, lambda model: model(x))[1].items())


@pytest.mark.parametrize("frozen", ["a b", "c", "a b c", "b"])
def test_frozen_weights(device, counted, frozen):
    model, x = Mlp("separate", (True, True)).to(device), torch.randn(40, WIDTH, device=device)
    for name in frozen.split():
        getattr(model, name).requires_grad_(False)
    model.x = nn.Parameter(x)
    assert_near(optimized(model)[0], optimized(model, "bf16")[0], lambda model: model(model.x))
    assert len(counted) == 4 + ("a" not in frozen) + ("c" not in frozen)


def test_an_mlp_keeps_less_than_in_bfloat16(device, counted):
    model, x = Mlp("separate", (False, False)).to(device), torch.randn(64, WIDTH, device=device)
    ours, plain = (saved_tensors(lambda p=p: optimized(model, p)[0](x))[1] for p in ("fp8", "bf16"))
    assert sum(t.nbytes for t in plain) - sum(t.nbytes for t in ours) == x.numel() - 2 * 4


def test_training_with_accumulation_and_checkpoints_follows_bfloat16(device, counted):
    model, batch = Decoder().to(device), tokens(device=device)

    def train(model, optimizer, run):
        for _ in range(3):
            for part in batch.split(2):
                (loss := run(model, part)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    loss = train(*optimized(model), nn.Module.__call__)
    assert loss == train(*optimized(model), lambda *call: checkpoint(*call, use_reentrant=False))
    assert loss == pytest.approx(train(*optimized(model, "bf16"), nn.Module.__call__), rel=0.02)
    assert loss < 0.95 * model(batch[2:]).item()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_the_optimizer_sees_what_is_not_finite(device, counted, value):
    model, optimizer = optimized(Mlp("separate", (False, False)).to(device), clip_grad_norm=1.0)
    before, y = copy.deepcopy(model.state_dict()), model(torch.randn(20, WIDTH, device=device))
    y.backward(torch.ones_like(y).index_fill(1, torch.tensor([3], device=device), value))
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_loss_scaler_sees_an_overflow_in_float16(device):
    layer, x = Float8Linear(32, 32, device=device), torch.randn(20, 32, device=device)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 1.0), torch.amp.GradScaler(device.type, 2.0**16)
    before = layer.weight.detach().clone()
    for is_skipped in True, False:  # float16 holds 2**15, and not 2**16
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            scaler.scale(layer(x).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.weight, before) == is_skipped
    assert distance(before - layer.weight, x.sum(0).expand(32, 32)) < 0.08


def test_compiled_blocks(device, counted):
    torch.compiler.reset()
    model, batch = Decoder().to(device), tokens(device=device)
    ours = optimized(model)[0]
    for block in ours.blocks:
        block.compile(backend="inductor" if device.type == "cuda" else "aot_eager_decomp_partition", fullgraph=True)
    assert_near(ours, optimized(model, "bf16")[0], lambda model: model(batch))
    assert len(counted) == 2 * len(BLOCK) * 3


def test_a_block_that_runs_its_own_forward_copies_and_skipping(counted):
    ours = optimized(Decoder(), skip=("head", "blocks.1.mlp"))[0]
    copied = pickle.loads(pickle.dumps(ours))
    copied.blocks[0].before.register_forward_hook(lambda *_: None)
    copied(tokens())
    wanted = [f"blocks.{i}.{name}" for i in range(2) for name in BLOCK if i == 0 or "mlp" not in name]
    assert fused(copied)["fp8"] == wanted
    ours = optimized(Decoder(), skip="fp8")[0]
    ours(tokens())
    assert "fp8" not in fused(ours)


def test_a_second_call_adds_or_removes_fp8(counted):
    model, optimizer = optimized(Decoder(), "bf16")
    for precision in "fp8", None:
        apex.optimize(model, optimizer, precision=precision)
        model(tokens())
        assert len(fused(model)["fp8"]) == 2 * len(BLOCK)
    apex.optimize(model, optimizer, precision="bf16")
    counted.clear()
    model(tokens())
    assert not counted and "fp8" not in str(apex.explain(model))


def test_compiled_for_tokens_that_depend_on_the_data(counted):
    torch.compiler.reset()
    model, x = optimized(nn.Sequential(nn.Linear(32, 32)))[0], torch.randn(9, 32).bfloat16()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got = torch.compile(lambda x: model[0](x[x[:, 0] > 0]), fullgraph=True, backend="aot_eager")(x)
    assert distance(got, F.linear(x[x[:, 0] > 0], *model.parameters())) < 0.05


def test_the_rule(counted, monkeypatch):
    monkeypatch.setattr(float8_rule, "LAUNCHES", 49.5 * float8_rule.SAVED * 32 * 64)
    layers = [nn.Linear(32, 64), nn.Softplus(), nn.Linear(64, 24), nn.Softplus(), nn.Linear(24, 16)]
    model = optimized(nn.Sequential(*layers))[0]
    for count, made in (49, 0), (50, 1):
        model(torch.randn(count, 32))
        assert len(counted) == made
    assert fused(model) == {"fp8": ["0"]} and "multiples of 16" in apex.explain(model).left_alone["2"]
    monkeypatch.undo()
    assert float8_rule.why_not([(768, 768)]) == "it is too narrow to gain by fp8"
    assert float8_rule.why_not([(4096, 4096)]) == ""


def test_without_fp8_products_it_warns_once_and_trains_in_bfloat16(monkeypatch):
    monkeypatch.setattr(float8_rule, "has_products", lambda device: False)
    model, batch = Decoder(), tokens()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = optimized(model)[0]
        losses = [ours(batch) for _ in range(2)]
    assert [str(w.message) for w in caught] == ['precision="fp8" trains in bfloat16, since cpu has no fp8 products.']
    assert losses == [optimized(model, "bf16")[0](batch)] * 2
    assert apex.explain(ours).fused["fp8"] == [] and "no fp8 products" in str(apex.explain(ours))
