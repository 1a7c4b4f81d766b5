"""An optimized model is still the user's model, whatever is done to it afterwards."""

import copy
import functools
import gc
import inspect
import os
import pickle
import runpy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import apex
import support.optimize as source
from apex._optimize import route
from support import ROOT, saved_tensors
from support.optimize import WIDTH, Block, Decoder, Gated, Norm, assert_same, fused, pair, tokens

BATCH = torch.arange(21).view(3, 7)


def loss(model):
    return model(BATCH)


def test_only_the_instance_changes():
    before = [dict(vars(holder)) for holder in (source, Block, Norm, nn.Linear, F)]
    ours, plain = pair(Decoder())
    assert_same(ours, plain, loss)
    assert [dict(vars(holder)) for holder in (source, Block, Norm, nn.Linear, F)] == before and not fused(plain)
    assert repr(ours) == repr(plain) and list(ours.state_dict()) == list(plain.state_dict())
    for got, want in zip(ours.modules(), plain.modules(), strict=True):
        assert isinstance(got, type(want))
        assert inspect.signature(got.forward) == inspect.signature(want.forward)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_optimized_and_runs_its_own_weights(duplicate):
    ours, plain = pair(Decoder())
    loss(ours)
    other = duplicate(ours)
    for p in ours.parameters():
        p.detach().zero_()
    assert_same(other, plain, loss)
    assert fused(other) == fused(ours)


def test_twice_does_no_harm():
    ours, plain = pair(Decoder(), skip="rope")
    kinds = [type(module) for module in ours.modules()]
    assert apex.optimize(ours) is ours and [type(module) for module in ours.modules()] == kinds
    assert_same(ours, plain, loss)
    assert set(fused(ours)) == {"head", "norm", "mlp", "add_norm", "qkv"}


def test_skipping_a_path():
    ours, plain = pair(Decoder(), skip=("blocks.0.mlp", "blocks.1", "head"))
    assert_same(ours, plain, loss)
    assert fused(ours) == {"norm": ["blocks.0.before", "blocks.0.between", "last"], "rope": ["blocks.0"]}
    assert apex.explain(ours).left_alone["blocks.0.mlp"] == "skipped"


def test_a_skipped_head_stays_skipped_and_is_not_reported_as_missed():
    ours = apex.optimize(apex.optimize(Decoder(), skip="head"))
    loss(ours)
    assert "head" not in fused(ours) and "head" not in apex.explain(ours).left_alone


def test_a_wrong_skip_changes_nothing():
    model = Decoder()
    with pytest.raises(ValueError, match="'norms'"):
        apex.optimize(model, precision="bf16", skip=["norms"])
    assert model.head.weight.dtype == torch.float32 and type(model.last) is Norm


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return self.base(x) + x[..., :1]


def replace_forward(module):
    old = module.forward
    module.forward = lambda x: old(x) * 2


CHANGES = {
    "forward hook": lambda m: m.blocks[0].mlp.a.register_forward_hook(lambda module, args, out: out * 2),
    "hook on the activation": lambda m: m.blocks[0].mlp.act.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "hook on a norm": lambda m: m.blocks[1].before.register_forward_hook(lambda module, args, out: out + 1),
    "backward hook": lambda m: m.blocks[0].mlp.c.register_full_backward_hook(lambda _, given, out: (given[0] * 2,)),
    "hook on a block": lambda m: m.blocks[0].register_forward_hook(lambda module, args, out: out * 2),
    "hook on the head": lambda m: m.head.register_forward_hook(lambda module, args, out: out.sin()),
    "adapter": lambda m: setattr(m.blocks[0].mlp, "b", Adapted(m.blocks[0].mlp.b)),
    "adapter on the head": lambda m: setattr(m, "head", Adapted(m.head)),
    "forward replaced": lambda m: replace_forward(m.blocks[0].mlp.c),
    "parametrization": lambda m: parametrize.register_parametrization(m.blocks[0].mlp.a, "weight", Doubled()),
    "parametrized norm": lambda m: parametrize.register_parametrization(m.last, "gain", Doubled()),
    "epsilon": lambda m: setattr(m.blocks[0].before, "tiny", 0.5),
    "activation": lambda m: setattr(m.blocks[0].mlp, "act", nn.Tanh()),
    "new weight": lambda m: setattr(m.blocks[0].before, "gain", nn.Parameter(torch.ones(WIDTH))),
    "new bias": lambda m: setattr(m.blocks[0].mlp.a, "bias", nn.Parameter(torch.ones(48))),
    "tied": lambda m: setattr(m.blocks[0].mlp.a, "weight", m.blocks[0].mlp.b.weight),
    "frozen": lambda m: m.blocks[0].mlp.requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_step_counts(name):
    ours, plain = pair(Decoder())
    assert_same(ours, plain, loss)
    for model in ours, plain:
        CHANGES[name](model)
    assert_same(ours, plain, loss)


def test_a_part_is_fused_again_once_its_hook_has_gone():
    ours = apex.optimize(Decoder())
    with ours.blocks[0].mlp.a.register_forward_hook(lambda *_: None):
        loss(ours)
        assert fused(ours)["mlp"] == ["blocks.1.mlp"] and "hooks" in apex.explain(ours).left_alone["blocks.0.mlp"]
    loss(ours)
    assert len(fused(ours)["mlp"]) == 2


def halved(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [
        (source, "turn", lambda x, cos, sin: x * cos),
        (source, "HEADS", 4),
        (Gated, "forward", lambda self, x: self.c(self.a(x))),
        (nn.SiLU, "forward", lambda self, x: x.tanh()),
        (F, "silu", lambda x, inplace=False: x.tanh()),
        (F, "silu", lambda x, inplace=False: x * torch.sigmoid(1.702 * x)),
        *[(F, name, halved(getattr(F, name))) for name in ("silu", "linear", "rms_norm", "cross_entropy")],
        (torch.Tensor, "pow", halved(torch.Tensor.pow)),
    ],
)
def test_a_patch_after_the_first_step_counts(monkeypatch, holder, name, value):
    ours, plain = pair(Decoder())
    loss(ours)
    monkeypatch.setattr("apex._optimize.program._remembered", {})
    monkeypatch.setattr(holder, name, value)
    assert_same(ours, plain, loss)


def test_a_global_hook_sees_every_module():
    ours, plain = pair(Decoder())
    loss(ours)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        loss(ours), loss(plain)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


LOG = []


def count(module):
    module.calls += 1


EFFECTS = {
    "attribute": (count, lambda m: m.calls),
    "list": (lambda m: m.log.append(1), lambda m: len(m.log)),
    "global list": (lambda m: LOG.append(1), lambda m: len(LOG)),
    "by way of __dict__": (lambda m: m.__dict__.update(calls=m.calls + 1), lambda m: m.calls),
    "buffer": (lambda m: m.total.add_(1), lambda m: int(m.total)),
    "iterator": (lambda m: next(m.numbers), lambda m: next(m.numbers)),
}


class Busy(Norm):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.calls, self.log, self.numbers = effect, 0, [], iter(range(9))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.effect(self)
        return super().forward(x)


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_once_for_each_call(name):
    LOG.clear()
    model = apex.optimize(Busy(EFFECTS[name][0]))
    for _ in range(3):
        model(torch.randn(2, WIDTH))
    assert EFFECTS[name][1](model) == 3


class Moody(Norm):
    def forward(self, x):
        return super().forward(x) * (2 if os.environ.get("MOOD") else 1) * (3 if x.shape[0] > 4 else 1)


def test_the_environment_and_the_batch_size_may_decide(monkeypatch):
    ours, plain = pair(Moody())
    for rows, mood in ((2, ""), (6, ""), (2, "good"), (4, ""), (5, "good")):
        monkeypatch.setenv("MOOD", mood)
        x = torch.randn(rows, WIDTH)
        assert_same(ours, plain, lambda model, x=x: model(x))
        assert fused(ours) == {"norm": [""]}


def test_one_trace_serves_all_lengths(monkeypatch):
    ours = apex.optimize(Decoder())
    loss(ours)
    monkeypatch.setattr(route, "trace", None)
    for length in range(4, 40):
        ours(tokens(2, length))
    assert len(fused(ours)["mlp"]) == 2


def test_an_attribute_that_keeps_changing_stops_the_tracing():
    ours, plain = pair(Norm())
    x = torch.randn(2, WIDTH)
    for step in range(route.MOST_TRACES + 2):
        ours.tiny = plain.tiny = 0.1 + step
        assert_same(ours, plain, lambda model: model(x))
    assert "keep changing" in str(apex.explain(ours))


def test_a_fused_form_that_fails_its_trial_is_not_used(monkeypatch):
    monkeypatch.setattr("apex._optimize.program._remembered", {})
    monkeypatch.setattr("apex._optimize.patterns.norm._dtype_used", lambda _: torch.float16)
    (ours, plain), x = pair(Norm()), torch.randn(2, WIDTH)
    assert_same(ours, plain, lambda model: model(x))
    assert not fused(ours) and "failed a trial" in str(apex.explain(ours))


def test_no_rows_prove_nothing():
    ours = apex.optimize(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)))
    assert ours(torch.empty(0, 4)).shape == (0, 4) and not fused(ours)


def test_wrong_input_gets_the_models_own_error():
    ours = apex.optimize(Gated())
    ours(torch.randn(2, WIDTH))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ours(torch.randn(2, WIDTH + 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    x, cos = torch.randn(2, 5, WIDTH, device=device, requires_grad=True), torch.randn(5, 8, device=device)
    ours, plain = pair(Block().to(device))
    assert_same(ours, plain, lambda model: checkpoint(model, x, cos, cos.sin(), use_reentrant=reentrant))
    assert set(fused(ours)) == {"norm", "mlp", "rope", "add_norm", "qkv"}


def test_second_derivatives_and_transforms():
    x = torch.randn(3, WIDTH, requires_grad=True)
    ours, plain = pair(nn.Sequential(Norm(), Gated()))
    assert_same(ours, plain, lambda m: torch.autograd.grad(m(x).square().sum(), x, create_graph=True)[0])
    assert_same(ours, plain, lambda m: torch.func.vmap(m)(x))
    values = {name: p.detach() * 2 for name, p in plain.named_parameters()}
    torch.testing.assert_close(*[torch.func.functional_call(m, values, x) for m in (ours, plain)])


@pytest.mark.parametrize("whole", [False, True])
def test_compiling(device, whole):
    torch.compiler.reset()
    ours, plain = pair(Decoder().to(device))
    for part in [ours] if whole else ours.blocks:
        part.compile(backend="aot_eager", fullgraph=True)
    assert_same(ours, plain, lambda model: model(BATCH.to(device)))


class Widening(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(WIDTH, 48)

    def forward(self, x):
        return nn.functional.gelu(self.dense(x))


def test_compiled_code_does_not_keep_an_mlps_hidden_state():
    def wide_tensors_kept(model, run):
        torch.compiler.reset()
        compiled = torch.compile(lambda x: run(model, x), backend="aot_eager_decomp_partition", fullgraph=True)
        saved = saved_tensors(lambda: compiled(torch.randn(5, 7, WIDTH, requires_grad=True)))[1]
        return sum(tensor.numel() == 5 * 7 * 48 for tensor in saved)

    ours, plain = pair(Gated())
    assert wide_tensors_kept(ours, nn.Module.__call__) == 2 < wide_tensors_kept(plain, nn.Module.__call__)
    assert wide_tensors_kept(ours, lambda model, x: checkpoint(model, x, use_reentrant=False)) == 0
    ours, plain = pair(nn.Sequential(Widening(), nn.Linear(48, WIDTH)))
    assert wide_tensors_kept(ours, nn.Module.__call__) == 1 < wide_tensors_kept(plain, nn.Module.__call__)


class Static(nn.Module):
    forward = staticmethod(lambda x: x * 2)


class Recursive(Norm):
    def forward(self, x):
        return super(type(self), self).forward(x)


class Final(Norm):
    def __init_subclass__(cls, *, needed):
        pass

    def get_output_embeddings(self):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [Static, Recursive, Final])
def test_a_class_that_cannot_be_subclassed_is_left_alone(kind):
    (ours, plain), x = pair(kind()), torch.randn(2, WIDTH)
    assert type(ours) is kind and torch.equal(ours(x), plain(x))


def test_a_registry_of_subclasses_keeps_its_entries():
    registry = {}

    class Registered(Norm):
        def __init_subclass__(cls):
            registry[cls.__name__] = cls

    class Mine(Registered):
        pass

    assert type(apex.optimize(Mine())).__name__ == "Mine" and registry["Mine"] is Mine


def test_export_sees_only_pytorchs_operators():
    program = torch.export.export(apex.optimize(Decoder()), (BATCH,))
    assert "apex" not in " ".join(str(node.target) for node in program.graph.nodes)


def test_a_model_is_freed_without_the_garbage_collector():
    ours = apex.optimize(Decoder())
    loss(ours).backward()
    gc.collect()
    gc.disable()
    try:
        weights = [weakref.ref(p) for p in ours.parameters()]
        del ours
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_explaining_before_a_forward_pass():
    assert "none has run yet" in str(apex.explain(apex.optimize(Decoder())))
    assert "has not been called" in str(apex.explain(Decoder()))


def test_the_demos_gpt(device):
    demo = runpy.run_path(str(ROOT / "examples/train_gpt.py"))
    ours, plain = pair(demo["GPT"](demo["RECIPES"]["cpu"]).to(device))
    assert_same(ours, plain, lambda model: demo["loss_on"](model, BATCH.to(device)))
    assert {kind: len(paths) for kind, paths in fused(ours).items() if kind != "add_norm"} == {
        "head": 1,
        "norm": 5,
        "mlp": 2,
    }
