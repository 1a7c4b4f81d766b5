"""Losses on lazy logits: which are fused, and that each equals PyTorch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support import assert_close
from support.logits import CLASSES, FEATURES, causal_loss, compare, gradients, pair


def flat_loss(logits, tokens, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), tokens.reshape(-1) % logits.size(-1), **options)


def ramp(like):
    return torch.linspace(0.5, 2, CLASSES, device=like.device)


def trained_with(loss_of):
    def program(model, tokens):
        loss = loss_of(model(tokens, with_loss=False), tokens)
        loss.backward(torch.linspace(1, 2, loss.numel()).view_as(loss).to(loss))
        return loss

    return program


FUSED = {
    "shifted labels": causal_loss,
    "module": lambda z, t: torch.nn.CrossEntropyLoss()(z.view(-1, CLASSES), t.view(-1)),
    "keywords": lambda z, t: F.cross_entropy(input=z.flatten(0, 1), target=t.flatten()),
    "shifted logits": lambda z, t: flat_loss(z[..., :-1, :].contiguous(), t[..., 1:]),
    "mask": lambda z, t: flat_loss(z[..., :-1, :][t[:, 1:] > 9].contiguous(), t[:, 1:][t[:, 1:] > 9]),
    "indices": lambda z, t: flat_loss(z[:, [3, 0, 3]], t[:, :3]),
    "one position": lambda z, t: F.cross_entropy(z[:, -1], t[:, 0]),
    "squeezed": lambda z, t: F.cross_entropy(z[None, :1].squeeze(), t[0]),
    "transposed": lambda z, t: F.cross_entropy(z.transpose(1, 2), t, reduction="none"),
    "permuted and sliced": lambda z, t: F.cross_entropy(z.permute(1, 2, 0)[1:, :30].contiguous(), t.t()[1:] % 30),
    "scaled": lambda z, t: flat_loss(0.3 * z / -2, t),
    "capped": lambda z, t: flat_loss(torch.tanh(z * 4 / 1.5) * 1.5, t),
    "capped and negated": lambda z, t: flat_loss(z.tanh() * 3 / -0.7, t),
    "bias": lambda z, t: flat_loss((z / 2 + ramp(z)[None]) * 3, t),
    "vocabulary": lambda z, t: flat_loss((z + ramp(z))[..., 2:33], t),
    "moved nowhere": lambda z, t: flat_loss(z.to(z.device).to(z.device, torch.float32).type_as(ramp(z)), t),
    "sum": lambda z, t: flat_loss(z, t, reduction="sum") / torch.tensor(7),
    "options": lambda z, t: flat_loss(z, t, weight=ramp(z), label_smoothing=0.1, ignore_index=int(t[0, 0])),
    "ignoring -1": lambda z, t: F.cross_entropy(z.view(-1, CLASSES), t.where(t > 9, -1).view(-1), ignore_index=-1),
    "changed in place": lambda z, t: flat_loss(z, t).mul_(2).add_(1),
    "rows changed in place": lambda z, t: flat_loss(z, t, reduction="none").mul_(2),
    "twice": lambda z, t: flat_loss(z[:1], t[:1]) + flat_loss(z[1:] * 2, t[1:]),
    "then read": lambda z, t: flat_loss(z, t) + z.logsumexp(-1).square().mean(),
    "metadata": lambda z, t: flat_loss(z, t) * len(z) * z.dim() * z.is_contiguous() * z.requires_grad / z.numel(),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(name, device):
    assert set(compare(trained_with(FUSED[name]), device)) == {True}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad


UNFUSED = {
    "argmax": lambda z, t: z.argmax(-1).float().mean() + flat_loss(z, t),
    "log_softmax": lambda z, t: F.nll_loss(z.log_softmax(-1).flatten(0, 1), t.flatten()),
    "class indices": lambda z, t: F.cross_entropy(z[0], ramp(z).softmax(0).expand(5, -1)),
    "unusual arguments": lambda z, t: F.cross_entropy(z, t.new_zeros(3, CLASSES)),
    "autograd Function": lambda z, t: flat_loss(Reversed.apply(z), t),
    "mul_": lambda z, t: flat_loss(z.mul_(2), t),
    "mul": lambda z, t: flat_loss(z * ramp(z), t),
    "tanh": lambda z, t: flat_loss(z.tanh().tanh(), t),
    "add": lambda z, t: flat_loss(z.tanh() + ramp(z), t),
    "view": lambda z, t: flat_loss(z.view(3, 10, -1)[:, :5], t),
    "index": lambda z, t: flat_loss(z[..., [4, 1, 2]], t),
}


@pytest.mark.parametrize("why", UNFUSED)
def test_not_fused(why):
    (reported,) = compare(trained_with(UNFUSED[why]))
    assert why in reported


def test_a_fused_step_takes_three_products_and_making_the_logits_none():
    model, _, tokens = pair()
    hidden = torch.randn(3, 5, FEATURES, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        logits = model.head(hidden).float() * 2
        assert counter.get_total_flops() == 0
        flat_loss(logits, tokens).backward()
    assert 0 < counter.get_total_flops() <= 3 * 2 * 15 * FEATURES * CLASSES


def test_an_added_bias_is_trained(device):
    def program(model, tokens):
        bias = ramp(tokens).requires_grad_()
        flat_loss(model(tokens, with_loss=False) / 3 + bias, tokens).backward()
        return bias.grad

    assert compare(program, device) == [True]


@pytest.mark.parametrize("frozen", ["", "head", "body embedding"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("loss_of", [causal_loss, UNFUSED["log_softmax"]])
def test_tied_and_frozen(frozen, tied, loss_of):
    def program(model, tokens):
        for name in frozen.split():
            getattr(model, name).requires_grad_(False)
        return trained_with(loss_of)(model, tokens)

    assert (compare(program, tied=tied) == [True]) == (loss_of is causal_loss)


def test_with_all_labels_ignored_the_mean_is_nan_and_the_gradients_zero(device):
    model, _, tokens = pair(device)
    loss = causal_loss(model(tokens, with_loss=False), torch.full_like(tokens, -100))
    loss.backward()
    assert loss.isnan() and not any(grad.any() for grad in gradients(model))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_made_inside", [False, True])
@pytest.mark.parametrize("name", ["shifted labels", "mask", "transposed", "capped", "vocabulary"])
def test_evaluation(mode, is_made_inside, name):
    def program(model, tokens):
        with mode() if is_made_inside else torch.enable_grad():
            logits = model(tokens, with_loss=False)
        with mode():
            loss, part = FUSED[name](logits, tokens), logits[1:].double()
        return loss, loss.requires_grad, part.argmax(-1), logits[0].clone(), logits.is_inference()

    assert compare(program) == [True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast", ["nothing", "the head", "the loss too"])
@pytest.mark.parametrize("is_read", [False, True])
def test_sixteen_bits(device, dtype, cast, is_read):
    *models, tokens = pair(device, dtype if cast == "nothing" else torch.float32)
    results = []
    for model in models:
        with torch.autocast(device.type, dtype, cast != "nothing"):
            logits = model(tokens, with_loss=False)
        if is_read:
            logits.sum()
        with torch.autocast(device.type, dtype, cast == "the loss too"):
            loss = flat_loss(logits, tokens)
        loss.backward()
        results.append([loss, logits.clone(), *gradients(model)])
    assert models[0].head.reports == ["sum" if is_read else True]
    for got, want in zip(*results):
        assert got.dtype == want.dtype
        assert_close(got, want, 8, dtype)  # either side rounds the logits and their gradient to 16 bits


def test_autocast_does_not_reach_back_to_a_head_that_ran_without_it():
    def program(model, tokens):
        logits = model(tokens, with_loss=False)
        with torch.autocast("cpu", torch.bfloat16):
            loss, read = flat_loss(logits, tokens), logits.tolist()
        loss.backward()
        return loss, read

    assert compare(program) == [True]


def test_a_grad_scaler_keeps_small_float16_gradients_and_sees_overflow(device):
    model, plain, tokens = pair(device)
    (plain(tokens)[0] * 1e-6).backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for scale, overflows in [(2.0**28, False), (2.0**60, True)]:
        scaler = torch.amp.GradScaler(device.type, init_scale=scale)
        with torch.autocast(device.type, torch.float16):
            loss = model(tokens)[0] * 1e-6
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale() < scale) == overflows
        for got, want in () if overflows else zip(gradients(model), gradients(plain)):
            assert_close(got * 1e6, want * 1e6, 8, torch.float16)
    assert model.head.reports == [True, True]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda z, t: F.cross_entropy(z[0], t[0, :4]),
        lambda z, t: F.cross_entropy(z[0], t[0].int()),
        lambda z, t: F.cross_entropy(z[0], t[0], reduction="all"),
        lambda z, t: F.cross_entropy(z[0], t[0], label_smoothing=2.0),
        lambda z, t: F.cross_entropy(z[0], t[0], ramp(z)[1:]),
        lambda z, t: F.cross_entropy(z[0], t[0], ramp(z).double()),
        lambda z, t: z[:, 1:].view(-1, CLASSES),
        lambda z, t: z.view(-1, 7),
        lambda z, t: z[3],
        lambda z, t: z.transpose(0, 3),
        lambda z, t: z + ramp(z)[1:],
        lambda z, t: z.numpy(),
        lambda z, t: copy.deepcopy(z),
    ],
)
def test_errors_are_pytorchs(wrong):
    *models, tokens = pair()
    errors = []
    for model in models:
        with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
            wrong(model(tokens, with_loss=False), tokens)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("wrong", [lambda z, t: F.cross_entropy(z[0], t[0] + CLASSES), lambda z, t: z[[5]]])
def test_out_of_bounds(wrong):
    model, _, tokens = pair()
    with pytest.raises(IndexError, match="out of bounds"):
        wrong(model(tokens, with_loss=False), tokens)


@pytest.mark.parametrize("input", [torch.ones(2, 3), torch.ones(2, FEATURES).double(), torch.tensor(1.0)])
def test_a_wrong_input_fails_at_the_head(input):
    with pytest.raises(RuntimeError):
        pair()[0].head(input)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around", ["head", "loss", "both"])
def test_checkpointing(reentrant, around):
    def program(model, tokens):
        head, loss_of = lambda hidden: model.head(hidden).tanh() * 3, lambda logits: causal_loss(logits, tokens)
        if around == "head":
            loss = loss_of(checkpoint(head, model.hidden(tokens), use_reentrant=reentrant))
        elif around == "loss":
            loss = checkpoint(loss_of, head(model.hidden(tokens)), use_reentrant=reentrant)
        else:
            loss = checkpoint(lambda hidden: loss_of(head(hidden)), model.hidden(tokens), use_reentrant=reentrant)
        loss.backward()
        return loss

    assert (set(compare(program)) == {True}) == (not reentrant or around != "head")


def test_offloading_saved_tensors_leaves_the_logits_lazy():
    def program(model, tokens):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            return trained_with(causal_loss)(model, tokens)

    assert compare(program) == [True]


@pytest.mark.parametrize("name", ["capped", "mask", "then read"])
def test_a_compiled_loss_stays_fused(name):
    torch.compiler.reset()
    compiled = torch.compile(FUSED[name], backend="eager")
    assert compare(
        lambda model, tokens: trained_with(compiled if model.head.is_lazy else FUSED[name])(model, tokens)
    ) == [True]


@pytest.mark.parametrize("name", ["shifted labels", "module"])
def test_a_usual_loss_compiles_once(name):
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(lambda z, t: FUSED[name](z, t * 1) * 2, backend=counter, dynamic=False)

    def program(model, tokens):
        step = trained_with(compiled if model.head.is_lazy else lambda z, t: FUSED[name](z, t) * 2)
        losses, frames = [step(model, tokens)], counter.frame_count
        with torch._dynamo.config.patch(error_on_recompile=True):
            losses += [step(model, tokens) for _ in range(2)]
        assert counter.frame_count == frames
        return losses

    assert compare(program) == [True] * 3
