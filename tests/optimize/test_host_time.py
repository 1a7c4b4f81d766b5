"""What a program leaves out to save the host's time changes no result."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import apex
from apex._optimize import program
from apex._optimize.patterns import mlp, norm, projections
from apex._runtime import backward_thread
from support import assert_close
from support.optimize import WIDTH, Decoder, Gated, assert_same, fused, pair, tokens

ROWS = 32  # from which on a call is not small


@pytest.fixture
def small_calls(monkeypatch):
    """The CPU gets the rule of a GPU."""
    monkeypatch.setattr(program, "_remembered", {})
    monkeypatch.setitem(program.SMALL, "cpu", ROWS * WIDTH)


class Encoder(nn.Module):
    """Each of its parts is one of PyTorch's operators."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.q, self.k, self.v, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.first, self.second, self.drop = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        x = self.first(x + self.drop(F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))))
        return self.second(x + self.drop(self.down(F.gelu(self.up(x)))))


def nodes_of(result):
    seen, pending = set(), [result.grad_fn]
    while pending:
        seen.add(node := pending.pop())
        pending += [other for other, _ in node.next_functions if other is not None and other not in seen]
    return seen


def python_nodes(result):
    kind = torch.autograd.function.BackwardCFunction
    return {type(node).__name__ for node in nodes_of(result) if isinstance(node, kind)}


def test_a_small_call_runs_pytorchs_operators_and_a_large_one_ours(small_calls):
    ours, plain = pair(Encoder())
    for rows, nodes in (ROWS - 1, set()), (ROWS, {"MlpBackward"}), (2, set()):
        x = torch.randn(1, rows, WIDTH)
        assert_same(ours, plain, lambda model, x=x: model(x))
        assert_same(ours, plain, lambda model, x=x: checkpoint(model, x, use_reentrant=False))
        assert python_nodes(ours(x)) == nodes
        assert set(fused(ours)) == {"norm", "add_norm", "qkv", "mlp"}
    assert "under 1,024 elements" in str(apex.explain(ours))


def test_a_small_call_drops_what_the_model_would(small_calls):
    (ours, plain), x = pair(Encoder(dropout=0.5)), torch.randn(2, 3, WIDTH)
    assert_same(ours, plain, lambda model: model(x))


@pytest.mark.parametrize("skip, nodes", [((), {"MlpBackward"}), ("mlp", set())])
def test_a_small_call_keeps_the_patterns_that_stand_for_many_operations(small_calls, skip, nodes):
    (ours, plain), batch = pair(Decoder(), skip=skip), tokens()
    assert_same(ours, plain, lambda model: model(batch))
    assert python_nodes(ours(batch)) & {"MlpBackward", "HeadLossBackward"} == {"HeadLossBackward", *nodes}


class Attention(nn.Module):
    def __init__(self, biases=(True,) * 3, key_heads=4, shows_keys=False):
        super().__init__()
        widths = WIDTH, key_heads * 8, key_heads * 8
        self.q, self.k, self.v = (nn.Linear(WIDTH, width, bias) for width, bias in zip(widths, biases))
        self.shows_keys = shows_keys

    def forward(self, x):
        q, k, v = (f(x).view(*x.shape[:2], -1, 8).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q * 0.5, k, v, enable_gqa=True)
        return torch.cat((mixed, k), 1) if self.shows_keys else mixed


@pytest.mark.parametrize(
    "options, most_bytes, products",
    [
        ({}, 2**20, 1),
        ({"biases": (False,) * 3, "key_heads": 2}, 2**20, 1),
        ({"biases": (True, False, True)}, 2**20, 3),
        ({"shows_keys": True}, 2**20, 3),
        ({}, 3 * WIDTH * WIDTH * 4 - 1, 3),
    ],
)
def test_a_small_call_joins_narrow_projections(small_calls, monkeypatch, options, most_bytes, products):
    monkeypatch.setattr(projections, "MOST_JOINED_BYTES", most_bytes)
    (ours, plain), x = pair(Attention(**options)), torch.randn(2, 3, WIDTH)
    assert_same(ours, plain, lambda model: model(x))
    assert sum(node.name() in ("AddmmBackward0", "MmBackward0") for node in nodes_of(ours(x))) == products
    for model in ours, plain:
        model.k.requires_grad_(False)
    assert_same(ours, plain, lambda model: model(x))


class SpelledOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        z = self.up(self.norm(x))
        return x + self.down(0.5 * z * (1 + torch.tanh((2 / math.pi) ** 0.5 * (z + 0.044715 * z**3))))


def test_a_small_call_takes_pytorchs_operator_for_an_activation_that_is_spelled_out(small_calls):
    (ours, plain), x = pair(SpelledOut()), torch.randn(2, 3, WIDTH)
    assert_same(ours, plain, lambda model: model(x))
    names = {node.name() for node in nodes_of(ours(x))}
    assert "GeluBackward0" in names and "TanhBackward0" not in names and not python_nodes(ours(x))


@pytest.mark.parametrize("is_cast", [False, True])
def test_a_small_call_fuses_a_layer_norm_only_to_save_a_cast(small_calls, monkeypatch, is_cast):
    ours, x, calls, fused_norm = apex.optimize(SpelledOut()), torch.randn(2, 3, WIDTH), [], norm.layer_norm
    with torch.autocast("cpu", enabled=is_cast):
        ours(x)
        monkeypatch.setattr(norm, "layer_norm", lambda *a, **k: calls.append(a) or fused_norm(*a, **k))
        ours(x)
    assert len(calls) == is_cast


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("kind", [Encoder, Decoder])
def test_with_one_gpu_backward_stays_on_the_callers_thread_while_a_graph_lives(device, monkeypatch, kind, gpus):
    monkeypatch.setattr(backward_thread, "gpus_in_use", lambda: gpus)
    ours, threads = apex.optimize(kind().to(device)), set()
    x = tokens(device=device) if kind is Decoder else torch.randn(2, 3, WIDTH, device=device)
    next(ours.parameters()).register_hook(lambda _: threads.add(threading.get_ident()))
    with torch.no_grad():
        ours(x)
    assert torch.autograd.is_multithreading_enabled()
    for _ in range(2):  # the first graph goes between the second's forward and its backward
        loss = ours(x).sum()
        assert torch.autograd.is_multithreading_enabled() == (gpus == 2)
        loss.backward()
    assert (threads == {threading.get_ident()}) == (gpus == 1 or device.type == "cpu")
    del loss
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("where", ["in inference mode", "on another thread", "during backward"])
def test_threads_come_back_at_the_next_call_if_the_last_graph_went(monkeypatch, where):
    monkeypatch.setattr(backward_thread, "gpus_in_use", lambda: 1)
    ours, x = apex.optimize(Encoder()), torch.randn(2, 3, WIDTH)
    results = [ours(x)]
    if where == "in inference mode":
        torch.inference_mode()(results.clear)()
    elif where == "on another thread":
        (thread := threading.Thread(target=results.clear)).start()
        thread.join()
    else:
        (leaf := torch.ones((), requires_grad=True)).register_hook(lambda _: results.clear())
        leaf.backward()
    with torch.no_grad():
        ours(x)
    assert not results and torch.autograd.is_multithreading_enabled()


def test_the_callers_own_choice_of_threads_stands(monkeypatch):
    monkeypatch.setattr(backward_thread, "gpus_in_use", lambda: 1)
    ours, x = apex.optimize(Encoder()), torch.randn(2, 3, WIDTH)
    with torch.autograd.set_multithreading_enabled(False):
        ours(x)
        assert not torch.autograd.is_multithreading_enabled()
    results = [ours(x)]
    with torch.autograd.set_multithreading_enabled(True):
        results.append(ours(x))
        assert torch.autograd.is_multithreading_enabled()
    results.clear()
    assert torch.autograd.is_multithreading_enabled()


def test_forced_kernels_serve_small_calls_too(kernel_device, small_calls):
    ours = apex.optimize(Encoder().to(kernel_device))
    nodes = python_nodes(ours(torch.randn(1, 2, WIDTH, device=kernel_device)))
    assert nodes == {"MlpBackward", "AddRowNormBackward", "ProjectionsBackward"}


def test_a_gpu_has_that_rule(gpu, monkeypatch):
    monkeypatch.delenv("APEX_BACKEND")
    ours = apex.optimize(Encoder().to(gpu))
    assert not python_nodes(ours(torch.randn(2, 8, WIDTH, device=gpu)))
    assert "MlpBackward" in python_nodes(ours(torch.randn(2**10, 2**7, WIDTH, device=gpu)))


class Widened(Gated):
    def forward(self, x):
        return F.linear(super().forward(x).float(), self.a.weight)


@pytest.mark.parametrize(
    "kind, weights, needs_autocast",
    [(Gated, torch.bfloat16, False), (Gated, torch.float32, True), (Widened, torch.bfloat16, True)],
)
def test_autocast_is_off_only_where_it_would_cast_nothing(device, monkeypatch, kind, weights, needs_autocast):
    (ours, plain), x = pair(kind().to(device, weights)), torch.randn(4, WIDTH, device=device).bfloat16()
    seen, operation = [], mlp.MLP
    monkeypatch.setattr(mlp, "MLP", lambda *a: seen.append(torch.is_autocast_enabled(device.type)) or operation(*a))
    with torch.autocast(device.type, torch.bfloat16):
        got, want = ours(x), plain(x)
        assert torch.is_autocast_enabled(device.type)
    assert seen[-1] == needs_autocast and got.dtype == want.dtype
    assert_close(got, want, roundings=4)
