"""Patterns are found by what they compute, and what only looks like one is left alone."""

import math
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import apex
from support import saved_tensors
from support.optimize import Decoder, assert_same, fused, pair, tokens

WIDTH = 16
EPSILON = types.SimpleNamespace(value=numpy.float64(1e-5))


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.w, self.b = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))
        self.one, self.two, self.both = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 48)
        self.down, self.same = nn.Linear(24, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, *others):
        return self.formula(self, x, *others)


def kinds_in(formula, device, *shapes):
    ours, plain = pair(Formula(formula).to(device))
    for scale in (1.0, 1e-3, 30.0):
        inputs = [torch.randn(shape, device=device) * scale for shape in shapes or [(3, 5, WIDTH)]]
        assert_same(ours, plain, lambda model, inputs=inputs: model(*inputs) + 0 * model.w[0])
    return set(fused(ours))


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


NORMS = {
    "weight last": lambda m, x: rms(x) * m.w,
    "one plus weight": lambda m, x: (1 + m.w) * rms(x.float()).type_as(x),
    "no weight": lambda m, x: rms(x),
    "by division": lambda m, x: x / (x.square().sum(-1, keepdim=True) / WIDTH + 1e-3).sqrt() * m.w,
    "PyTorch's RMS": lambda m, x: F.rms_norm(x, (WIDTH,), m.w),
    "PyTorch's layer": lambda m, x: F.layer_norm(x, (WIDTH,), m.w, m.b, 1e-3),
    "layer by hand": lambda m, x: m.b + m.w * rms(x - x.mean(-1, keepdim=True)),
    "by variance": lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, unbiased=False, keepdim=True) + 1e-4).sqrt(),
    "by var_mean": lambda m, x: (
        (x - (both := torch.var_mean(x, -1, correction=0, keepdim=True))[1]) / (both[0] + 1e-4).sqrt()
    ),
    "unsqueezed": lambda m, x: x * (x.pow(2).mean(-1).unsqueeze(-1) + EPSILON.value).rsqrt(),
    "gate after": lambda m, x: rms(x) * m.w * F.silu(m.same(x)),
    "gate before": lambda m, x: rms(x * F.silu(m.same(x))) * m.w,
}
NOT_NORMS = {
    "epsilon outside the root": lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-8) * m.w,
    "unbiased variance": lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "another dimension": lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
    "clamped statistics": lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).clamp(max=1e20) + 1e-6),
    "statistics without a gradient": lambda m, x: m.same(x) * torch.rsqrt(m.same(x).detach().pow(2).mean(-1, True)),
    "a branch on values": lambda m, x: rms(x) if x.abs().max() < 20 else x,
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm(device, name):
    assert kinds_in(NORMS[name], device) == {"norm"}


@pytest.mark.parametrize("name", NOT_NORMS)
def test_what_is_no_norm(name):
    assert kinds_in(NOT_NORMS[name], "cpu") == set()


def gelu_by_tanh(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def halves(m, x, activated):
    parts = m.both(x).chunk(2, -1)
    return m.down(F.silu(parts[activated]) * parts[1 - activated])


MLPS = {
    "GELU": lambda m, x: m.down(F.gelu(m.one(x))),
    "GELU by erf": lambda m, x: m.down((h := m.one(x)) * 0.5 * (1 + torch.erf(h / math.sqrt(2)))),
    "GELU by tanh": lambda m, x: m.down(gelu_by_tanh(m.one(x))),
    "ReLU in place": lambda m, x: m.down(F.relu(m.one(x), inplace=True)),
    "gated": lambda m, x: m.down(m.two(x) * F.silu(m.one(x))),
    "gated by sigmoid": lambda m, x: m.down((h := m.one(x)) * h.sigmoid() * m.two(x)),
    "first half": lambda m, x: halves(m, x, 0),
    "second half": lambda m, x: halves(m, x, 1),
    "by matmul": lambda m, x: F.gelu(x @ m.one.weight.T + m.one.bias) @ m.down.weight.t(),
}
NOT_MLPS = {
    "quick GELU": lambda m, x: m.down((h := m.one(x)) * torch.sigmoid(1.702 * h)),
    "clamped far out": lambda m, x: m.down(F.gelu(m.one(x)).clamp(-1e4, 1e4)),
    "capped far out": lambda m, x: m.down(1e5 * torch.tanh(F.gelu(m.one(x)) / 1e5)),
    "a multiplier": lambda m, x: m.down(F.silu(m.one(x) * 1.0001) * m.two(x)),
    "up plus one": lambda m, x: m.down(F.silu(m.one(x)) * (m.two(x) + 1)),
    "dropout inside": lambda m, x: m.down(F.dropout(F.gelu(m.one(x)), 0.3)),
    "the hidden state used twice": lambda m, x: m.down(h := F.gelu(m.one(x))) + h[..., :WIDTH],
    "two inputs": lambda m, x: m.down(F.silu(m.one(x)) * m.two(x * 2)),
}


@pytest.mark.parametrize("name", MLPS)
def test_an_mlp(device, name):
    assert kinds_in(MLPS[name], device) == {"mlp"}


@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.GELU()])
def test_a_compiled_mlp(device, activation):
    torch.compiler.reset()
    ours, plain = pair(nn.Sequential(nn.Linear(WIDTH, 24), activation, nn.Linear(24, WIDTH)).to(device))
    ours.compile(backend="aot_eager_decomp_partition", fullgraph=True)
    x = torch.randn(3, 5, WIDTH, device=device)
    assert_same(ours, plain, lambda model: model(x))


@pytest.mark.parametrize("name", NOT_MLPS)
def test_what_is_no_mlp(name):
    assert kinds_in(NOT_MLPS[name], "cpu") == set()


def by_halves(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def by_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def partly(m, x, cos, sin):
    turned, rest = (y := m.same(x))[..., :8], y[..., 8:]
    return torch.cat((turned * cos[..., :8] + by_halves(turned) * sin[..., :8], rest), -1)


def with_half_tables(m, x, cos, sin):
    (a, b), cos, sin = m.same(x).chunk(2, -1), cos[..., :8], sin[..., :8]
    return torch.cat((a * cos + b * sin, b * cos - a * sin), -1)


ROPES = {
    "halves": lambda m, x, cos, sin: (y := m.same(x)) * cos + by_halves(y) * sin,
    "pairs": lambda m, x, cos, sin: (y := m.same(x)) * cos + by_pairs(y) * sin,
    "partly": partly,
    "half tables, the other way": with_half_tables,
}
SHAPES = (2, 3, 5, WIDTH), (5, WIDTH), (5, WIDTH)


@pytest.mark.parametrize("name", ROPES)
def test_a_rotary_embedding(device, name):
    assert kinds_in(ROPES[name], device, *SHAPES) == {"rope"}


def test_what_is_no_rotary_embedding():
    assert not kinds_in(lambda m, x, c, s: (y := m.same(x)) * c + by_halves(y) * s * 0.999, "cpu", *SHAPES)


def test_tables_that_are_learnt_get_their_gradient(device):
    def formula(m, x, cos, sin):
        return x * (cos * m.w) + by_halves(x) * (sin * m.b)

    kinds_in(formula, device, *SHAPES)


SUMS = {
    "after": lambda m, x: F.layer_norm(x + m.same(x), (WIDTH,), m.w, m.b),
    "the sum goes on": lambda m, x: (total := x + m.same(x)) + m.same(rms(total) * m.w),
    "in place": lambda m, x: rms(m.same(x).add_(x)),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_and_its_norm(device, name):
    assert kinds_in(SUMS[name], device) == {"norm", "add_norm"}


def test_dropout_before_the_sum_drops_its_share(device):
    def formula(m, x):
        total = x + F.dropout(m.same(x), 0.25, m.training)
        return rms(total), total

    ours, x = apex.optimize(Formula(formula).to(device)), torch.randn(256, WIDTH, device=device)
    branch, kept = ours.same(x), ours(x)[1] - x
    is_dropped = kept == 0
    assert "add_norm" in fused(ours) and is_dropped.float().mean().item() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(kept, (branch / 0.75).masked_fill(is_dropped, 0))
    torch.testing.assert_close(ours.eval()(x)[1], x + branch)


def test_a_whole_model(device):
    ours, plain = pair(Decoder().to(device))
    for shape in ((3, 7), (4, 4), (1, 9), (2, 1), (3, 7)):
        batch = tokens(*shape, device)
        assert_same(ours, plain, lambda model, batch=batch: model(batch))
    blocks = ["blocks.0", "blocks.1"]
    assert fused(ours) == {
        "head": ["head"],
        "norm": [*[f"{block}.{name}" for block in blocks for name in ("before", "between")], "last"],
        "mlp": [f"{block}.mlp" for block in blocks],
        "rope": blocks,
        "add_norm": blocks,
        "qkv": blocks,
    }


def test_pytorchs_own_transformer(device):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, dropout=0.0, activation="gelu", batch_first=True)
    (ours, plain), x = pair(nn.TransformerEncoder(layer, 2).to(device)), torch.randn(3, 5, WIDTH, device=device)
    assert_same(ours, plain, lambda model: model(x))
    assert [len(fused(ours)[kind]) for kind in ("norm", "mlp")] == [4, 2]
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x), plain.eval()(x))


def test_three_heads_may_each_have_a_backward_pass(kernel_device):
    ours = apex.optimize(Formula(lambda m, x: (m.one(x), m.two(x), m.same(x))).to(kernel_device))
    for output in ours(torch.randn(3, WIDTH, device=kernel_device)):
        output.sum().backward()
    assert not fused(ours) and ours.same.bias.grad.eq(3).all()


@pytest.mark.parametrize(("positions", "classes"), [(256, 50), (8, 64)])
def test_a_head_beside_a_longer_table_or_padded(positions, classes):
    model = nn.Sequential(nn.Embedding(positions, 1), nn.Embedding(50, 8), nn.Linear(8, classes))
    apex.optimize(model)
    F.cross_entropy(model[2](model[1](words := torch.arange(9))), words)
    assert fused(model) == {"head": ["2"]}


def test_it_keeps_less_for_backward(kernel_device):
    def kept(model):
        saved = saved_tensors(lambda: model(tokens(8, 16, kernel_device)))[1]
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}.values())

    ours, plain = pair(Decoder().to(kernel_device))
    assert kept(ours) < 0.8 * kept(plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_dtypes_stay_as_they_were(device, dtype, is_autocast):
    for formula in (*NORMS.values(), *MLPS.values(), *SUMS.values()):
        ours, plain = pair(Formula(formula).to(device, torch.float32 if is_autocast else dtype))
        x = torch.randn(3, 5, WIDTH, device=device, dtype=ours.w.dtype)
        with torch.autocast(device.type, dtype, is_autocast):
            got, want = ours(x), plain(x)
        assert got.dtype == want.dtype and (got - want).norm() < 4 * torch.finfo(dtype).eps * want.norm()
