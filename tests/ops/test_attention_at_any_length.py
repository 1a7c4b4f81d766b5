"""Attention at lengths that keep changing gives PyTorch's values, from few of cuDNN's plans."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import apex
from apex._ops.attention import any_length
from apex._ops.attention.any_length import MOST_PLANNED, ROUND, attention_at_any_length
from apex._optimize import playback, program
from apex.contrib.multihead_attn import SelfMultiheadAttn
from support import assert_close
from support.optimize import Decoder, assert_same, pair, tokens

BATCH, HEADS, SIZE = 2, 4, 64
MASKS = {
    "keys": lambda seen: seen[:, :, :1],
    "expanded keys": lambda seen: seen[:, :, :1].expand(-1, HEADS, seen.shape[2], -1),
    "pairs": lambda seen: seen,
    "a matrix": lambda seen: seen[0, 0],
    "one column": lambda seen: seen[..., :1],
    "added": lambda seen: torch.randn_like(seen, dtype=torch.bfloat16).masked_fill(~seen, -torch.inf),
}


@pytest.fixture(autouse=True)
def nothing_planned(monkeypatch):
    monkeypatch.setattr(any_length, "_planned", collections.defaultdict(set))


@pytest.fixture
def cudnn(gpu):
    if "Cudnn" not in F.scaled_dot_product_attention(*problem(ROUND, ROUND, gpu)).grad_fn.name():
        pytest.skip("needs a GPU on which PyTorch prefers cuDNN's attention")
    return gpu


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Every length is fleeting, and every call has this size."""
    monkeypatch.setattr(any_length, "MOST_PLANNED", 0)
    for name in ("SMALL", "SMALL_WITH_MASK") if request.param == "large" else ():
        monkeypatch.setattr(any_length, name, 0)
    return request.param


class Plans(TorchDispatchMode):
    """The lengths with which cuDNN is called."""

    def __enter__(self):
        self.lengths = set()
        return super().__enter__().lengths

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "cudnn_attention" in func.__name__ and "backward" not in func.__name__:
            self.lengths.add((args[0].shape[2], args[1].shape[2]))
        return func(*args, **kwargs or {})


def problem(queries, keys, device, dtype=torch.bfloat16, key_heads=HEADS):
    shapes = (queries, HEADS), (keys, key_heads), (keys, key_heads)
    return [torch.randn(BATCH, *s, SIZE, device=device, dtype=dtype).transpose(1, 2).requires_grad_() for s in shapes]


def mask_of(kind, queries, keys, device):
    seen = torch.rand(BATCH, 1, queries, keys, device=device) < 0.7
    return MASKS[kind](seen.index_fill(3, torch.tensor(0, device=device), True))


def assert_is_attention(function, tensors, mask, is_causal=False, **options):
    got = function(*tensors, mask, 0.0, is_causal, **options)
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    mask = mask if mask is None or mask.dtype is torch.bool else mask.double()
    want = F.scaled_dot_product_attention(*exact, mask, 0.0, is_causal, **options)
    grad = torch.randn_like(got)
    got_grads, want_grads = torch.autograd.grad(got, tensors, grad), torch.autograd.grad(want, exact, grad.double())
    for found, wanted in zip((got, *got_grads), (want, *want_grads)):
        # Fused kernels round the probabilities and their gradients too, and the largest of many errors counts.
        assert_close(found, wanted, roundings=8, dtype=got.dtype)


@pytest.mark.parametrize("queries, keys", [(5, 5), (3, 9), (9, 3), (1, 7), (ROUND, 5), (5, ROUND), (ROUND + 1, 2)])
@pytest.mark.parametrize("kind", MASKS)
def test_padding_changes_no_value(kind, queries, keys):
    mask = mask_of(kind, queries, keys, "cpu")
    mask = mask if mask.dtype is torch.bool else mask.double()
    assert_is_attention(any_length._padded, problem(queries, keys, "cpu", torch.float64), mask, scale=0.3)


@pytest.mark.parametrize("queries, keys", [(5, 5), (3, 9)])
def test_causal_padding_needs_no_mask(queries, keys):
    tensors = problem(queries, keys, "cpu", torch.float64, key_heads=2)
    assert_is_attention(any_length._padded, tensors, None, is_causal=True, enable_gqa=True)


def test_an_expanded_mask_is_not_copied_in_full(monkeypatch):
    shapes = []
    monkeypatch.setattr(any_length, "pytorchs_attention", lambda q, k, v, mask: shapes.append(mask.shape) or q)
    any_length._padded(*problem(5, 7, "cpu"), mask_of("expanded keys", 5, 7, "cpu"))
    assert shapes == [(BATCH, 1, 1, ROUND)]


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_as_a_bias(kind):
    (query, *others), mask = problem(5, 7, "cpu"), mask_of(kind, 5, 7, "cpu")
    bias = any_length._as_bias(mask, query, 7)
    assert bias.shape == (BATCH, HEADS, 5, 7) and all(stride % 16 == 0 for stride in bias.stride()[:3])
    assert_close(*[F.scaled_dot_product_attention(query, *others, each) for each in (bias, mask)])


def test_the_first_lengths_and_the_round_ones_keep_their_plans():
    lengths = [*range(10, 10 + MOST_PLANNED), 2 * ROUND, 99] * 2
    fleeting = [n for n in lengths if any_length._is_fleeting(*problem(n, n, "cpu")[:2])]
    assert fleeting == [99, 99]


def test_programs_call_it(monkeypatch):
    monkeypatch.setattr(program, "_remembered", {})
    ours, plain = pair(Decoder())
    assert_same(ours, plain, lambda model, batch=tokens(): model(batch))  # noqa: B008
    calls = []
    monkeypatch.setattr(any_length, "pytorchs_attention", lambda q, *_, **__: calls.append(q) or q)
    ours(tokens())
    assert len(calls) == len(ours.blocks)


@pytest.mark.parametrize("kind", MASKS)
def test_masked_values_on_a_gpu(cudnn, size, kind):
    with Plans() as plans:
        for queries, keys in (37, 37), (50, 90):
            mask = mask_of(kind, queries, keys, cudnn)
            if kind == "one column":  # which PyTorch's fused kernels refuse
                mask = mask.expand(-1, -1, -1, keys).contiguous()
            assert_is_attention(attention_at_any_length, problem(queries, keys, cudnn), mask, scale=0.1)
    assert plans == (set() if size == "small" else {(ROUND, ROUND)})


@pytest.mark.parametrize(
    "queries, keys, is_causal, planned",
    [(37, 37, True, (ROUND, ROUND)), (37, 37, False, (37, 37)), (50, 90, False, (50, 90))],
)
def test_values_without_a_mask_on_a_gpu(cudnn, size, queries, keys, is_causal, planned):
    tensors = problem(queries, keys, cudnn, key_heads=2)
    with Plans() as plans:
        assert_is_attention(attention_at_any_length, tensors, None, is_causal, enable_gqa=True, scale=0.1)
    assert plans == (set() if size == "small" else {planned})


@pytest.mark.parametrize("kind", ["pairs", None])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_result_is_laid_out_as_cudnns(cudnn, size, order, kind):
    undone = [order.index(dim) for dim in range(4)]
    tensors = [tensor.permute(order).contiguous().permute(undone) for tensor in problem(37, 37, cudnn)]
    mask = kind and mask_of(kind, 37, 37, cudnn)
    causal = F.scaled_dot_product_attention(*tensors, is_causal=True)
    assert attention_at_any_length(*tensors, mask, is_causal=mask is None).stride() == causal.stride()


def test_a_mask_of_another_dtype_is_left_to_pytorch(cudnn, size, monkeypatch):
    mask = torch.randn(BATCH, 1, 37, 37, device=cudnn)
    monkeypatch.setattr(any_length, "pytorchs_attention", lambda q, k, v, given, *_: given)
    assert attention_at_any_length(*problem(37, 37, cudnn), mask) is mask


def test_without_the_other_kernels_operators_a_small_call_is_padded(cudnn, size, monkeypatch):
    monkeypatch.setattr(any_length, "flash_attention", None)
    monkeypatch.setattr(any_length, "efficient_attention", None)
    with Plans() as plans:
        assert_is_attention(attention_at_any_length, problem(37, 37, cudnn), None, is_causal=True)
    assert plans == {(ROUND, ROUND)}


def test_more_queries_than_keys_do_not_see_padding(cudnn, size):
    assert_is_attention(attention_at_any_length, problem(90, 50, cudnn), None, is_causal=True)


def test_what_only_cudnn_can_fuse_is_padded_however_small(cudnn, size):
    tensors, mask = problem(37, 37, cudnn, key_heads=2), mask_of("pairs", 37, 37, cudnn)
    with Plans() as plans:
        assert_is_attention(attention_at_any_length, tensors, mask, enable_gqa=True)
    assert plans <= {(ROUND, ROUND)}


def test_it_follows_autocast_and_the_callers_choice_of_kernel(cudnn, size):
    tensors, mask = problem(37, 37, cudnn, torch.float32), mask_of("added", 37, 37, cudnn).float()
    with torch.autocast("cuda", torch.bfloat16), Plans() as plans:
        assert attention_at_any_length(*tensors, mask).dtype == torch.bfloat16
    assert plans == (set() if size == "small" else {(ROUND, ROUND)})
    with sdpa_kernel(SDPBackend.MATH), Plans() as plans:
        attention_at_any_length(*problem(37, 37, cudnn), is_causal=True)
        assert not (plans or torch.backends.cuda.cudnn_sdp_enabled())
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), Plans() as plans:
        attention_at_any_length(*problem(37, 37, cudnn), is_causal=True)
    assert len(plans) == 1


def test_queries_that_see_no_key_stay_finite(cudnn, size):
    """As under left padding."""
    tensors, mask = problem(37, 37, cudnn), mask_of("pairs", 37, 37, cudnn)
    mask[:, :, :5] = False
    result = attention_at_any_length(*tensors, mask)
    assert all(t.isfinite().all() for t in (result, *torch.autograd.grad(result.sum(), tensors)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        width = HEADS * SIZE
        self.norm, self.qkv, self.up, self.down = nn.LayerNorm(width), *(nn.Linear(width, n * width) for n in (3, 1, 1))

    def forward(self, x, mask):
        q, k, v = (part.unflatten(2, (HEADS, SIZE)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + F.scaled_dot_product_attention(q, k, v, mask, 0.5).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(x)))


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "played back"])
def test_a_second_pass_drops_what_the_first_did(cudnn, size, way, monkeypatch):
    monkeypatch.setattr(program, "_remembered", {})
    monkeypatch.setattr(playback, "PLAIN_CALLS", 1)
    layer, mask = apex.optimize(Layer().to(cudnn, torch.bfloat16)), mask_of("pairs", 37, 37, cudnn)
    x = torch.randn(BATCH, 37, HEADS * SIZE, device=cudnn, dtype=torch.bfloat16)

    def outcome(run):
        torch.manual_seed(1)
        (result := run(leaf := x.clone().requires_grad_())).sum().backward()
        return torch.cat((result, leaf.grad))

    with Plans() as plans, torch.no_grad():
        layer(x, mask)
    assert (37, 37) not in plans
    want = outcome(lambda leaf: layer(leaf, mask))
    for _ in range(2):
        if way == "played back":
            got = outcome(lambda leaf: layer(leaf, mask))
        else:
            got = outcome(lambda leaf: checkpoint(layer, leaf, mask, use_reentrant=way == "reentrant"))
        assert_close(got, want, roundings=2)  # the queries' gradient is added up in no fixed order


def test_multihead_attention_plans_only_its_first_lengths(cudnn, monkeypatch):
    monkeypatch.setattr(any_length, "MOST_PLANNED", 1)
    layer = SelfMultiheadAttn(HEADS * SIZE, HEADS).to(cudnn, torch.float16)
    exact = copy.deepcopy(layer).double()
    with Plans() as plans:
        for length in 20, 21, 22, 20:
            x = torch.randn(length, BATCH, HEADS * SIZE, device=cudnn, dtype=torch.float16)
            # Three products, the probabilities and the result are rounded.
            assert_close(layer(x, x, x)[0], exact(*[x.double()] * 3)[0], roundings=8)
    assert plans == {(20, 20)}
