import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from apex.nn import LinearCrossEntropyLoss
from apex.nn.functional import linear_cross_entropy, linear_log_probs
from support import FLOATS, assert_close, no_host_sync, saved_tensors
from support.ranks import on_ranks, the_device


def problem(device, tokens=9, features=16, classes=37, dtype=torch.float32):
    x, weight, bias = torch.randn(tokens, features), torch.randn(classes, features) / 4, torch.randn(classes)
    target = torch.randint(classes, (tokens,))
    target[1::4] = -100
    return *[t.to(device, dtype).requires_grad_() for t in (x, weight, bias)], target.to(device)


def logits_of(x, weight, bias, logit_scale=1.0, soft_cap=None):
    z = F.linear(x.double(), weight.double(), None if bias is None else bias.double()) * logit_scale
    return z if soft_cap is None else soft_cap * (z / soft_cap).tanh()


def formula(x, linear_weight, target, linear_bias=None, weight=None, reduction="mean", z_loss=0.0, **options):
    plain = {name: options.pop(name) for name in ("ignore_index", "label_smoothing") if name in options}
    z, weight = logits_of(x, linear_weight, linear_bias, **options), None if weight is None else weight.double()
    loss = F.cross_entropy(z, target.long(), weight, reduction=reduction, **plain)
    squares = (-z_loss * z.logsumexp(1, keepdim=True) ** 2).expand_as(z)
    return loss + F.nll_loss(
        squares, target.long(), weight, reduction=reduction, ignore_index=plain.get("ignore_index", -100)
    )


def assert_same(got, want, leaves, grad=None):
    """In 16 bits, the logits and their gradient are rounded on the way, and a rounded logit enters an exponential."""
    dtype, grad = leaves[0].dtype, torch.randn_like(got) if grad is None else grad
    assert_close(got, want, 2, dtype)
    wanted = torch.autograd.grad(want, leaves, grad.double())
    for ours, theirs, leaf in zip(torch.autograd.grad(got, leaves, grad), wanted, leaves):
        assert ours.dtype == leaf.dtype
        assert_close(ours, theirs, 8)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("apex._ops.head.sweep.MOST_ROWS", 128)
    monkeypatch.setattr("apex._ops.head.sweep.FEW_ROWS", 0)


@given(
    st.tuples(st.integers(1, 7), st.sampled_from([8, 13, 32]), st.sampled_from([2, 40, 515, 2100])),
    st.sampled_from(FLOATS),
    st.fixed_dictionaries(
        {"reduction": st.sampled_from(["mean", "sum", "none"])},
        optional={
            "linear_bias": st.none(),
            "weight": st.none(),
            "label_smoothing": st.just(0.2),
            "logit_scale": st.sampled_from([0.5, -1.0]),
            "soft_cap": st.sampled_from([2.0, 1e4]),
            "z_loss": st.just(0.01),
        },
    ),
    st.booleans(),
)
def test_against_the_formula(device, sizes, dtype, options, is_strided):
    torch.manual_seed(0)
    x, weight, bias, target = problem(device, *sizes, dtype)
    tensors = {"linear_bias": bias, "weight": torch.rand(sizes[2], device=device) + 0.5}
    options = options | {name: tensor for name, tensor in tensors.items() if name in options}
    arguments = (
        (x.T.contiguous().T, weight.T.contiguous().T, target.repeat(2, 1).T.int()[:, 0])
        if is_strided
        else (x, weight, target)
    )
    leaves = [x, weight] + [bias] * ("linear_bias" in options)
    assert_same(linear_cross_entropy(*arguments, **options), formula(*arguments, **options), leaves)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("uses", ["log-probabilities", "entropy", "both"])
def test_log_probabilities_and_entropy_for_any_gradient(device, dtype, uses):
    x, weight, bias, target = problem(device, 6, classes=1100, dtype=dtype)
    bias.data[200:900], target = -math.inf, target.clamp(max=199)
    found = linear_log_probs(
        x.view(2, 3, -1), weight, target.view(2, 3), linear_bias=bias, temperature=0.7, return_entropy=True
    )
    logs = (logits_of(x, weight, bias.clamp(min=-1e4)) / 0.7).log_softmax(1)
    wanted = torch.stack((logs.gather(1, target.clamp(min=0)[:, None])[:, 0], -(logs.exp() * logs).sum(1)))
    wanted = (wanted * (target >= 0)).view(2, 2, 3)
    got, want = (
        (torch.stack(found), wanted) if uses == "both" else (found[uses == "entropy"], wanted[int(uses == "entropy")])
    )
    assert_close(got, want, 2, dtype)
    grad = torch.randn_like(got)
    for ours, theirs in zip(*[torch.autograd.grad(y, (x, weight), grad.to(y.dtype)) for y in (got, want)]):
        assert_close(ours, theirs, 8)


def test_the_temperature_comes_after_the_cap(device):
    x, weight, _, target = problem(device)
    want = -F.cross_entropy(logits_of(x, weight, None, 3.0, 2.0) / 0.5, target, reduction="none")
    assert_close(linear_log_probs(x, weight, target, logit_scale=3.0, soft_cap=2.0, temperature=0.5), want)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_several_chunks(device, reduction, small_chunks):
    x, weight, bias, target = problem(device, 140)
    target.clamp_(min=0)[3] = -100
    options = {"linear_bias": bias, "reduction": reduction}
    assert_same(
        linear_cross_entropy(x, weight, target, **options), formula(x, weight, target, **options), [x, weight, bias]
    )


def test_the_weights_gradient_is_summed_in_float32(small_chunks):
    x, weight, _, target = problem("cpu", 128, dtype=torch.bfloat16)
    one, many = [
        torch.autograd.grad(linear_cross_entropy(x.repeat(n, 1), weight, target.clamp(min=0).repeat(n)), weight)[0]
        for n in (1, 512)
    ]
    assert_close(many, one)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_keeps_the_small_terms_of_a_scaled_loss(device, reduction):
    """Without a float16 logit's lift, most of softmax / tokens would round to 0."""
    x, weight, _, target = problem(device, 4, classes=4096, dtype=torch.float16)
    x.data *= 0.1
    weights = torch.full((4096,), 1e-3, device=device)
    options = {"reduction": reduction, "logit_scale": 1e-3, "weight": weights}
    got, want = linear_cross_entropy(x, weight, target, **options), formula(x, weight, target, **options)
    scale = 2.0**24 if reduction == "mean" else 2.0**34
    ours, theirs = [torch.autograd.grad(loss.sum() * scale, weight)[0] for loss in (got, want)]
    others = torch.ones(4096, dtype=torch.bool, device=device).index_fill(0, target[target >= 0], False)
    assert_close(ours[others], theirs[others], 4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_second_backward_and_a_loss_changed_in_place(device, dtype):
    x, weight, _, target = problem(device, classes=40, dtype=dtype)
    loss, grad = linear_cross_entropy(x, weight, target), torch.tensor(3.0, device=device)
    loss /= 4
    first = torch.autograd.grad(loss, (x, weight), grad, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    for again, earlier, copy in zip(torch.autograd.grad(loss, (x, weight), grad), first, kept):
        assert torch.equal(again, copy)
        assert torch.equal(earlier, copy)
    assert grad == 3
    linear_cross_entropy(x, weight, target, reduction="none").mul_(2).sum().backward()


@pytest.mark.parametrize("tokens", [0, 5])
def test_no_token_counts(device, tokens):
    x, weight, bias, target = problem(device, tokens)
    target.fill_(-100)
    loss = linear_cross_entropy(x, weight, target, linear_bias=bias)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (x, weight, bias)))
    assert linear_cross_entropy(x, weight, target, reduction="sum") == 0


def test_an_ignored_label_that_is_a_class_and_the_z_loss_apart(device):
    x, weight, _, target = problem(device)
    target = target.clamp(min=0)
    loss, z_loss = linear_cross_entropy(x, weight, target, ignore_index=0, z_loss=0.1, return_z_loss=True)
    assert not z_loss.requires_grad
    assert_close(loss - z_loss, formula(x, weight, target, ignore_index=0))
    assert_close(z_loss, 0.1 * logits_of(x, weight, None)[target != 0].logsumexp(1).square().mean())


@pytest.mark.parametrize(("is_frozen", "products"), [(False, 3), (True, 2)])
def test_no_products_for_ignored_rows_or_a_frozen_head(device, is_frozen, products, small_chunks):
    x, weight, _, target = problem(device, 8, classes=40)
    with FlopCounterMode(display=False) as counter:
        linear_cross_entropy(x, weight.requires_grad_(not is_frozen), target).backward()
    assert counter.get_total_flops() == products * 2 * 6 * 16 * 40


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("way", ["mean", "none", "compiled", "second derivative"])
def test_no_path_holds_the_logits(way):
    x, weight, _, target = problem("cpu", 1024, 8, 32768)
    function = linear_cross_entropy
    if way == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    loss, saved = saved_tensors(lambda: function(x, weight, target, reduction="none" if way == "none" else "mean"))
    assert sum(tensor.numel() for tensor in saved) < 3 * (x.numel() + weight.numel())
    if way != "compiled":
        with Largest() as largest:
            loss = function(x, weight, target, reduction="none" if way == "none" else "mean").sum()
            torch.autograd.grad(loss, (x, weight), create_graph=way == "second derivative")
        assert 0 < largest.size <= 1024 * 32768 / 8


def test_second_derivatives_and_transforms(monkeypatch):
    monkeypatch.setattr("apex._ops.head.twin.STRETCH", 2)
    x, weight, bias, target = problem("cpu", 3, 2, 5, torch.float64)

    def both(x, weight, bias):
        loss = linear_cross_entropy(x, weight, target, linear_bias=bias, z_loss=0.1, label_smoothing=0.1, soft_cap=2.0)
        return loss + sum(linear_log_probs(x, weight, target, linear_bias=bias, return_entropy=True))

    assert torch.autograd.gradcheck(both, (x, weight, bias), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(both, (x, weight, bias), fast_mode=True)
    each = torch.vmap(
        torch.func.grad(lambda w, *row: linear_cross_entropy(row[0], w, row[1], reduction="sum")), (None, 0, 0)
    )
    assert_close(
        each(weight, x, target).sum(0), torch.autograd.grad(formula(x, weight, target, reduction="sum"), weight)[0]
    )


def test_autocast_and_a_tied_head(device):
    _, weight, _, target = problem(device)
    tokens = target.clamp(min=0).flip(0)
    with torch.autocast(device.type, torch.bfloat16):
        loss = linear_cross_entropy(weight[tokens], weight, target)
    assert loss.dtype == torch.float32
    got, want = [torch.autograd.grad(y, weight)[0] for y in (loss, formula(weight[tokens], weight, target))]
    assert_close(got, want, 4, torch.bfloat16)


@pytest.mark.parametrize("label", [37, -1, 2**40])
def test_a_label_that_is_no_class(device, label, small_chunks):
    x, weight, _, target = problem(device)
    target[2] = label
    with pytest.raises(IndexError, match=f"target holds {label}, .* 37 classes"):
        linear_cross_entropy(x, weight, target)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"target": torch.zeros(8, dtype=torch.int64)}, "target has shape"),
        ({"target": torch.zeros(9, 37)}, "probabilities"),
        ({"target": torch.zeros(9, dtype=torch.int64, device="meta")}, "target is on meta"),
        ({"linear_weight": torch.zeros(16, 37)}, "linear_weight"),
        ({"linear_weight": torch.zeros(37, 16).half()}, "linear_weight has dtype"),
        ({"linear_bias": torch.zeros(36)}, "linear_bias"),
        ({"weight": torch.ones(36)}, "weight has shape"),
        ({"weight": torch.ones(37, requires_grad=True)}, "Detach"),
        ({"reduction": "avg"}, "reduction"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"soft_cap": 0}, "soft_cap"),
        ({"z_loss": -1}, "z_loss"),
        ({"logit_scale": math.nan}, "logit_scale"),
        ({"logit_scale": torch.ones((), requires_grad=True)}, "logit_scale"),
    ],
)
def test_bad_input(change, words):
    x, weight, _, target = problem("cpu")
    with pytest.raises((RuntimeError, ValueError), match=words):
        linear_cross_entropy(**{"input": x, "linear_weight": weight, "target": target} | change)


def test_the_module(device):
    x, *_, target = problem(device)
    head = LinearCrossEntropyLoss(16, 37, bias=True, label_smoothing=0.1, device=device)
    assert_close(head(x, target), F.cross_entropy(head.linear(x), target, label_smoothing=0.1))
    head.linear.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="hooks"):
        head(x, target)
    with pytest.raises(TypeError, match="softcap"):
        LinearCrossEntropyLoss(16, 37, softcap=1)


def on_a_shard(rank):
    device = the_device()
    x, weight, bias, target = problem(device, classes=37)
    rows, weights = slice(*[0, 5, 37][rank : rank + 2]), torch.rand(37).to(device)
    for reduction in "mean", "none":
        options = {"weight": weights, "reduction": reduction, "label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 3.0}
        got = linear_cross_entropy(
            x, weight[rows], target, linear_bias=bias[rows], process_group=dist.group.WORLD, **options
        )
        want = formula(x, weight, target, linear_bias=bias, **options)
        assert_close(got, want)
        ours, theirs = [torch.autograd.grad(loss.square().sum(), (x, weight, bias)) for loss in (got, want)]
        for part, a, b in zip((slice(None), rows, rows), ours, theirs):
            assert_close(a[part], b[part], 2)
    got = linear_log_probs(x, weight[rows], target, return_entropy=True, process_group=dist.group.WORLD)[1]
    want = linear_log_probs(x, weight, target, return_entropy=True)[1]
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(entropy.sum(), x)[0] for entropy in (got, want)], 2)
    return True


def test_a_vocabulary_split_unevenly_over_ranks(device):
    assert all(on_ranks(2, on_a_shard, device=device))


def test_without_waiting_and_in_a_cuda_graph(gpu):
    x, weight, _, target = problem(gpu, 2000, 64, 1000)

    def gradient(**options):
        return torch.autograd.grad(linear_cross_entropy(x, weight, target, **options), weight)[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        gradient()
        with no_host_sync():
            gradient(skip_ignored=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = gradient()
    target[:1500] = -100
    graph.replay()
    assert_close(got, torch.autograd.grad(formula(x, weight, target), weight)[0], 2)


def test_memory_at_the_size_of_llama(gpu):
    x, weight = [
        torch.randn(rows, 2048, device=gpu, dtype=torch.bfloat16).div_(8).requires_grad_() for rows in (8192, 128256)
    ]
    target = torch.randint(128256, (8192,), device=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    losses = linear_cross_entropy(x, weight, target)
    losses.backward()
    assert torch.cuda.max_memory_allocated() - before - x.grad.nbytes - weight.grad.nbytes < 2 * 2**30
    want = torch.autograd.grad(formula(x[-8:], weight.detach(), target[-8:], reduction="sum") / 8192, x)[0]
    assert_close(x.grad[-8:], want[-8:], 8)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_that_are_computed_count_for_nothing(device, reduction, small_chunks, monkeypatch):
    monkeypatch.setattr("apex._ops.head.sweep._may_wait", lambda *_: False)
    x, weight, bias, target = problem(device, 150)
    options = {"linear_bias": bias, "reduction": reduction}
    got, want = linear_cross_entropy(x, weight, target, **options), formula(x, weight, target, **options)
    assert_same(got, want, [x, weight, bias])
