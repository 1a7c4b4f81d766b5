"""Whoever reads lazy logits gets the right values and gradients, or an error."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from apex._optimize.logits import lazy_logits
from apex.optimizers import FusedAdam
from support.logits import CLASSES, causal_loss, compare, pair


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def written_through_numpy(logits):
    view = logits[1]
    logits.detach().numpy()[1, 2] = 7
    return view


def with_new_data(logits):
    logits.data = torch.ones(2, 3)
    return logits.shape, logits + 1


def as_new_data(logits):
    other = torch.zeros(1)
    other.data = logits.data
    return other


READS = {
    "tolist": lambda z: z.tolist(),
    "item": lambda z: (z[0, 0, 0].item(), float(z.detach()[0, 1, 2]), float(f"{z[0, 0, 0]:.2f}")),
    "numpy": lambda z: (z.detach().numpy(), z.numpy(force=True), np.asarray(z.data)),
    "printing": lambda z: repr(z.detach()) == repr(z.detach().clone()) and "grad_fn" in repr(z),
    "pickle": lambda z: [(again := pickle.loads(pickle.dumps(z))), again.requires_grad, type(again) is torch.Tensor],
    "save": saved_and_loaded,
    "deepcopy": lambda z: copy.deepcopy([z.detach()[0], z.detach()[1] * 2]),
    "copy": lambda z: copy.copy(z.detach()),
    "addresses": lambda z: (z[1].data_ptr() - z.data_ptr(), z.untyped_storage().nbytes()),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "pytree": lambda z: tree_map(torch.sum, {"logits": [z, z.float()]}),
    "lists": lambda z: (torch.cat([z, z * 2]), torch.stack(list(z)), z.chunk(2, -1)),
    "out": lambda z: torch.add(torch.ones(3, 5, CLASSES), 1, out=z.detach()) + z,
    "constructors": lambda z: (torch.as_tensor(z), torch.zeros_like(z), z.new_ones(2), z.long(), torch.Tensor(z)),
    "parameter": lambda z: torch.nn.Parameter(z.detach()) * 2,
    "as an index": lambda z: torch.zeros(3, 5, CLASSES).masked_fill(z > 0, 1),
    "distribution": lambda z: torch.distributions.Categorical(logits=z).entropy(),
    "reshaped in place": lambda z: (z.unsqueeze_(0).transpose_(1, 2).shape, z.stride(), z[0, 1] * 1),
    "apply_": lambda z: z.detach().apply_(abs) + z,
    "written through numpy": written_through_numpy,
    "new data": with_new_data,
    "as new data": as_new_data,
}


@pytest.mark.parametrize("name", READS)
def test_reading_after_backward(name):
    def program(model, tokens):
        loss, logits = model(tokens)
        loss.backward()
        return READS[name](logits)

    assert compare(program) == [True]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its DLPack does not ask whether there is memory")
def test_what_takes_their_address_behind_pythons_back_gets_an_error():
    model, _, tokens = pair()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(model(tokens, with_loss=False))


STEPS = [
    lambda z: z.double(),
    lambda z: z.contiguous(),
    lambda z: z.detach(),
    lambda z: z * 1.5,
    lambda z: z.tanh(),
    lambda z: z + torch.linspace(0, 1, z.shape[-1]),
    lambda z: z[::2],
    lambda z: z[..., : z.shape[-1] // 2 + 1],
    lambda z: z[None],
    lambda z: z[0] if z.dim() > 1 else z,
    lambda z: z[[0, -1, 0]],
    lambda z: z[torch.arange(len(z)) != 1],
    lambda z: z.transpose(0, -1),
    lambda z: z.movedim(-1, min(1, z.dim() - 1)),
    lambda z: z.reshape(-1, z.shape[-1]),
    lambda z: z.clone(),
    lambda z: z.add_(1),
    lambda z: z[0].zero_()[None],
    lambda z: F.cross_entropy(z, torch.zeros(z.shape[:1] + z.shape[2:]).long())[None] if z.dim() > 1 else z,
]
LOSS = len(STEPS) - 1


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([*range(LOSS), *[LOSS] * 4])), min_size=2, max_size=8))
def test_any_sequence_of_operations(steps):
    def program(model, tokens):
        tensors, losses = [model(tokens, with_loss=False)], []
        for back, step in steps:
            (losses if step == LOSS else tensors).append(STEPS[step](tensors[max(-back, -len(tensors))]))
        facts = [(t.shape, t.dtype, t.requires_grad, t.is_contiguous()) for t in tensors]
        total = sum(t.mean() for t in losses or tensors)
        try:
            if total.requires_grad:
                total.backward()
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            return None
        return facts, [t.float() for t in tensors + losses], [p.grad for p in model.parameters()]

    torch.manual_seed(0)
    lazy, plain, tokens = pair()
    if (want := program(plain, tokens)) is not None:
        got = program(lazy, tokens)
        assert got[0] == want[0]
        torch.testing.assert_close(got[1:], want[1:])


def test_the_logits_are_computed_once(monkeypatch):
    model, _, tokens = pair()
    logits = model(tokens, with_loss=False)
    shifted, doubled = logits[:, 1:].contiguous(), logits.double()
    products, linear = [], F.linear
    monkeypatch.setattr(F, "linear", lambda *tensors: products.append(tensors) or linear(*tensors))
    shifted.argmax(), logits.sum(), doubled.max(), causal_loss(logits, tokens)
    assert len(products) == 1 and model.head.reports == ["argmax"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reading_without_gradients_first_loses_none(mode):
    def program(model, tokens):
        logits = model(tokens, with_loss=False)
        with mode():
            logits.argmax(-1)
        logits.square().mean().backward()

    assert compare(program) == ["argmax"]


def test_indices_may_be_changed_afterwards():
    def program(model, tokens):
        picked = model(tokens, with_loss=False).detach()[index := torch.tensor([2, 0])]
        index.zero_()
        return causal_loss(picked, tokens[:2]), picked

    assert compare(program) == [True]


def by_retaining(loss_of, logits):
    loss = loss_of(logits.retain_grad)
    loss.backward()
    return logits.grad


def by_a_hook(loss_of, logits):
    seen = []
    loss_of(lambda: logits.register_hook(lambda grad: seen.append(grad) or grad.clamp(min=0))).backward()
    return seen


def by_backward(loss_of, logits):
    loss_of(int).backward(inputs=[logits])
    return logits.grad


def by_second_derivatives(loss_of, logits):
    (grad,) = torch.autograd.grad(loss_of(int), logits, create_graph=True)
    grad.square().sum().backward(retain_graph=True)
    return torch.autograd.grad(grad.square().sum(), logits)


def by_an_edge(loss_of, logits):
    return torch.autograd.grad(loss_of(int), [torch.autograd.graph.get_gradient_edge(logits)])


@pytest.mark.parametrize("ask", [by_retaining, by_a_hook, by_backward, by_second_derivatives, by_an_edge])
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("is_derived", [False, True])
def test_the_gradient_of_the_logits(ask, is_late, is_derived, device):
    def program(model, tokens):
        logits = model(tokens, with_loss=False)
        derived = (logits[:, 1:] / 2).tanh() * 2

        def loss_of(request):
            is_late or request()
            loss = F.cross_entropy(derived.transpose(1, 2), tokens[:, 1:], label_smoothing=0.1)
            is_late and request()
            return loss

        return ask(loss_of, derived if is_derived else logits)

    reports = compare(program, device)
    assert reports == [True] or not is_late


def test_the_gradients_of_logits_and_weights_together():
    def program(model, tokens):
        loss, logits = model(tokens)
        loss.backward(inputs=[logits, model.head.weight], retain_graph=True)
        other_loss, other = model(tokens)
        return logits.grad.clone(), torch.autograd.grad(other_loss, [other, model.body.weight])

    assert compare(program) == [True, True]


def test_changing_the_logits_after_the_loss_leaves_their_gradient():
    def program(model, tokens):
        loss, logits = model(tokens)
        logits.retain_grad()
        logits.data.zero_()
        loss.backward()
        return logits.grad

    assert compare(program) == [True]


def test_a_detached_leaf_gets_its_own_gradient():
    def program(model, tokens):
        logits = model(tokens, with_loss=False)
        leaf = logits.detach().requires_grad_()
        causal_loss(leaf, tokens).backward()
        assert model.head.weight.grad is None
        logits.backward(leaf.grad)

    compare(program)


def test_backward_twice_and_second_derivatives(device):
    def program(model, tokens):
        loss = model(tokens)[0]
        loss.backward(retain_graph=True)
        (grad,) = torch.autograd.grad(loss, model.body.weight, create_graph=True)
        (loss + grad.square().sum()).backward()

    assert compare(program, device) == [True]


CHANGES = {
    "SGD": lambda model, hidden: torch.optim.SGD(model.parameters(), lr=1e-3).step(),
    "fused AdamW": lambda model, hidden: torch.optim.AdamW(model.parameters(), 1e-5, fused=True).step(),
    "FusedAdam": lambda model, hidden: FusedAdam(model.parameters(), 1e-5).step(),
    "one weight": lambda model, hidden: model.head.weight.data[7, 3].add_(1e-3),
    "rows swapped": lambda model, hidden: setattr(model.head.weight, "data", model.head.weight.data.flip(0)),
    "bias": lambda model, hidden: model.head.bias.data.neg_(),
    "input": lambda model, hidden: hidden.data[1, 2].zero_(),
    "dtype": lambda model, hidden: model.double(),
    "freed": lambda model, hidden: model.head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_logits_that_can_no_longer_be_had(name, device):
    model, _, tokens = pair(device)
    logits = model.head(hidden := model.hidden(tokens))
    causal_loss(logits, tokens).backward()
    CHANGES[name](model, hidden)
    assert logits.float()[0].shape == (5, CLASSES)
    for read in (torch.argmax, repr, lambda z: causal_loss(z, tokens)):
        with pytest.raises(RuntimeError, match=r'can no longer be computed.*skip=\("head",\)'):
            read(logits)


@pytest.mark.parametrize("keep", [torch.clone, lambda z: z.detach().clone(), lambda z: (z.argmax(), z)[1], "frozen"])
def test_logits_that_outlast_a_step(keep):
    def program(model, tokens):
        model.head.requires_grad_(keep != "frozen")
        loss, logits = model(tokens)
        loss.backward()
        kept = logits if keep == "frozen" else keep(logits)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return kept

    assert compare(program) == [True]


def test_a_nan_is_not_taken_for_a_change():
    model, _, tokens = pair()
    model.head.weight.data[0, 0] = torch.nan
    loss, logits = model(tokens)
    assert loss.isnan() and logits[..., 0].isnan().all()


@pytest.mark.parametrize("keep", ["nothing", "the loss", "logits that were read"])
def test_the_hidden_states_are_freed_without_the_garbage_collector(keep):
    model, _, tokens = pair()
    causal_loss(model(tokens, with_loss=False), tokens)  # whatever is imported on the way holds on to frames
    gc.disable()
    try:
        hidden = model.hidden(tokens)
        memory = weakref.ref(hidden.untyped_storage())
        logits = model.head(hidden).tanh()
        loss = causal_loss(logits, tokens)
        if keep != "nothing":
            loss.backward()
        if keep == "logits that were read":
            logits.sum()
        else:
            del logits
        if keep == "nothing":
            del loss
        del hidden
        assert memory() is None
    finally:
        gc.enable()


def test_logits_smaller_than_the_hidden_states_do_not_hold_them():
    hidden, weight, reports = torch.randn(6, 32), torch.randn(4, 32), []
    want, memory = F.linear(hidden, weight), weakref.ref(hidden.untyped_storage())
    logits = lazy_logits(hidden, weight, None, lambda *report: reports.append(report))
    F.cross_entropy(logits, torch.arange(6) % 4)
    del hidden
    assert memory() is None and reports == [(True, "")] and torch.equal(logits, want)


@torch.no_grad()
def test_decoding_gets_plain_logits():
    model, _, tokens = pair()
    assert type(model(tokens[:, :1], with_loss=False)) is torch.Tensor and not model.head.reports


def test_transforms_get_plain_logits():
    assert "transform" in compare(lambda model, tokens: torch.func.vmap(model)(tokens))[0]


def test_a_cuda_graph_replays_the_loss_and_refuses_its_logits(gpu):
    model, plain, tokens = pair(gpu)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            model(tokens)
        with torch.cuda.graph(graph, stream=stream):
            loss, logits = model(tokens)
        tokens.copy_(tokens.flip(1))
        graph.replay()
        torch.testing.assert_close(loss, plain(tokens)[0])
    with pytest.raises(RuntimeError, match="CUDA graph"):
        logits.argmax()
