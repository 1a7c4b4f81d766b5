import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._ops.attention import attend, batched
from apex.contrib.multihead_attn import EncdecMultiheadAttn, SelfMultiheadAttn, fast_mask_softmax_dropout_func
from support import assert_close, no_host_sync, saved_tensors
from support.layers import DTYPES, assert_matches, attention, laid_out, layouts, replayed, with_parameters

# Norm, projection, probabilities, heads and output are each rounded, there and back.
ROUNDINGS = 10


def formula(module, shift, query, key, p):
    """Sample by sample and head by head. `shift` is (batch, queries, keys), and `p` the parameters by name."""
    d, u = module.head_dim, query
    if module.include_norm_add:
        gain, offset = (value for name, value in p.items() if name.startswith("lyr_nrm"))
        u = (u - u.mean(2, keepdim=True)) / (u.var(2, correction=0, keepdim=True) + 1e-5).sqrt() * gain + offset

    def project(x, name, start):
        return (x @ p[name].T + p.get(name.replace("weight", "bias"), 0))[..., start : start + d]

    def head(h):
        if key is not None:
            parts = [project(u, "in_proj_weight_q", d * h)]
            parts += [project(key, "in_proj_weight_kv", 2 * d * h + i * d) for i in range(2)]
        elif module.separate_qkv_params:
            parts = [project(u, f"{letter}_weight", d * h) for letter in "qkv"]
        else:
            parts = [project(u, "in_proj_weight", 3 * d * h + i * d) for i in range(3)]
        return torch.stack([attention(*[part[:, b] for part in parts], shift[b]) for b in range(len(shift))], 1)

    out = torch.cat([head(h) for h in range(module.num_heads)], 2) @ p["out_proj_weight"].T + p.get("out_proj_bias", 0)
    return out + query if module.include_norm_add else out


def check(module, device, dtype, masks=(), mask_dtype=torch.bool, layout="contiguous", autocast=None):
    cross = isinstance(module, EncdecMultiheadAttn)
    queries, keys, batch = 5, 9 if cross else 5, 2
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) / 4)
    if getattr(module, "k_bias", None) is not None:
        module.k_bias = None  # its gradient is zero up to rounding, which no relative tolerance fits
    shift, options = torch.zeros(batch, queries, keys).double(), {}
    for name, rows, axis in ("key_padding_mask", batch, 1), ("attn_mask", queries, 0):
        if name in masks:
            hidden = (torch.rand(rows, keys) < 0.4) & (torch.arange(keys) != 2)
            mask, added = (hidden * 3).to(mask_dtype), torch.where(hidden, -torch.inf, 0.0)
            if axis and getattr(module, "mask_additive", False):
                mask = added = added + torch.randint(-4, 4, added.shape) / 2
            shift, options[name] = shift + added.unsqueeze(axis), laid_out(mask.to(device), layout)

    def call(run, query, key=None):
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            out, weights = run(query, key, None, need_weights=True, **options)
        assert weights is None
        return out

    def exact(query, *rest):
        return formula(module, shift, query, rest[0] if cross else None, dict(zip(module.state_dict(), rest[cross:])))

    function, parameters = with_parameters(module.to(device, dtype), call)
    inputs = [torch.randn(n, batch, module.embed_dim).to(device, dtype) for n in (queries, keys)[: 1 + cross]]
    assert assert_matches(function, exact, [*inputs, *parameters], ROUNDINGS, layout).dtype == (autocast or dtype)


@settings(max_examples=25)
@given(
    kind=st.sampled_from(["packed", "separate", "cross"]),
    head_dim=st.sampled_from([5, 8]),
    options=st.tuples(st.booleans(), st.booleans(), st.sampled_from(["fast", "default"])),
    additive=st.booleans(),
    masks=st.sets(st.sampled_from(["key_padding_mask", "attn_mask"])),
    mask_dtype=st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.float32]),
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
)
def test_every_option(device, kind, head_dim, options, additive, masks, mask_dtype, dtype, layout):
    torch.manual_seed(0)
    if kind == "cross":
        module = EncdecMultiheadAttn(3 * head_dim, 3, 0.0, *options)
    else:
        module = SelfMultiheadAttn(3 * head_dim, 3, 0.0, *options, kind == "separate", additive)
    check(module, device, dtype, masks, mask_dtype, layout)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_follows_autocast(device, dtype):
    for module in (
        SelfMultiheadAttn(24, 3, bias=True, include_norm_add=True, mask_additive=True),
        EncdecMultiheadAttn(24, 3, include_norm_add=True, impl="default"),
    ):
        check(module, device, torch.float32, ["key_padding_mask", "attn_mask"], autocast=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["key_padding_mask", "attn_mask"])
def test_a_query_with_every_key_hidden_attends_to_nothing(device, dtype, name):
    module, x = SelfMultiheadAttn(128, 2).to(device, dtype), torch.randn(8, 8, 128, device=device, dtype=dtype)
    hidden = (torch.arange(8, device=device) == 3)[:, None].expand(8, 8)
    output = module(x, x, x, **{name: hidden})[0]
    rows = output if name == "attn_mask" else output.transpose(0, 1)
    assert rows.flatten(1).any(1).tolist() == [row != 3 for row in range(8)]
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(output.sum(), module.parameters()))


def test_dropout_follows_the_argument_and_not_the_mode(device):
    module, x = SelfMultiheadAttn(8, 1, dropout=0.5).to(device), torch.randn(6, 1, 8, device=device)
    calm = module.train()(x, x, x, is_training=False)[0]
    calm.sum().backward()
    assert_close(calm, formula(module, [0.0], x, None, module.state_dict()), 2)
    draws = module.eval()(x.expand(6, 20000, 8), None, None)[0]
    assert draws.std(1).min() > 0.01
    assert ((draws.mean(1) - calm[:, 0]).abs() < 5 * draws.std(1) / 20000**0.5).all()


@pytest.mark.parametrize("dropout", [0.25, 1.0])
def test_the_residual_branch_is_dropped_too(device, dropout):
    module = SelfMultiheadAttn(8, 1, dropout, bias=True, include_norm_add=True).to(device)
    torch.nn.init.ones_(module.out_proj_bias)
    x = torch.randn(16, 64, 8, device=device)
    assert (module(x, x, x)[0] == x).float().mean().item() == pytest.approx(dropout, abs=0.03)


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 3, 2), (3, 0, 2), (3, 3, 0)])
def test_empty(device, queries, keys, batch):
    module = EncdecMultiheadAttn(8, 2).to(device)
    out = module(torch.ones(queries, batch, 8, device=device), torch.ones(keys, batch, 8, device=device), None)[0]
    out.sum().backward()
    assert out.shape == (queries, batch, 8) and not out.any()
    assert not any(p.grad.any() for p in module.parameters())


@pytest.mark.parametrize(("dropout", "dtype"), [(0.0, torch.float32), (0.1, torch.float32), (0.1, torch.float64)])
@pytest.mark.parametrize("masked", [False, True])
def test_memory_is_linear_in_the_length(device, dropout, dtype, masked):
    module, length = SelfMultiheadAttn(12, 2, dropout).to(device, dtype), 600
    x = torch.randn(length, 1, 12).to(device, dtype)
    mask = torch.arange(length, device=device)[None] > 500 if masked else None
    _, saved = saved_tensors(lambda: module(x, x, x, key_padding_mask=mask))
    assert max(tensor.untyped_storage().nbytes() for tensor in saved) < length**2


@pytest.mark.parametrize("mask_rows", [1, 10])
def test_chunks_of_queries(device, monkeypatch, mask_rows):
    monkeypatch.setattr(batched, "QUERY_CHUNK", 4)
    tensors = [torch.randn(shape, device=device).double() for shape in [(10, 8), (7, 8), (7, 8), (mask_rows, 7)]]

    def chunked(dropout, *tensors):
        torch.manual_seed(0)
        return attend(*[t[None, None] for t in tensors], dropout, 8**-0.5)[0, 0]

    assert_matches(lambda *t: chunked(0.0, *t), attention, tensors)
    # Backward must draw the same dropout again.
    assert torch.autograd.gradcheck(lambda *t: chunked(0.3, *t), [t.requires_grad_() for t in tensors], fast_mode=True)


@pytest.mark.parametrize("impls", [("fast", "default"), ("default", "fast")])
def test_loads_the_norm_under_either_name(impls):
    source, target = (torch.nn.ModuleList([SelfMultiheadAttn(8, 2, include_norm_add=True, impl=i)]) for i in impls)
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter)
    state, names = source.state_dict(), list(source.state_dict())
    target.load_state_dict(state)
    assert all(map(torch.equal, source.parameters(), target.parameters())) and list(state) == names


def test_initialisation():
    torch.manual_seed(1)
    module = EncdecMultiheadAttn(12, 2, bias=True, include_norm_add=True)
    torch.manual_seed(1)
    wanted = [torch.empty(rows, 12).uniform_(-0.5, 0.5) for rows in (12, 24, 12)]
    wanted += [torch.zeros(12), torch.zeros(24), torch.zeros(12), torch.ones(12), torch.zeros(12)]
    assert all(torch.equal(*pair) for pair in zip(module.parameters(), wanted, strict=True))


def test_compiles_whole():
    module, x = SelfMultiheadAttn(8, 2, bias=True, include_norm_add=True), torch.randn(5, 2, 8)
    mask = torch.eye(2, 5)
    assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x, x, x, mask)[0], module(x, x, x, mask)[0])


X = torch.ones(5, 2, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SelfMultiheadAttn(8, 3), AssertionError, "must divide"),
        (lambda: EncdecMultiheadAttn(8, 2, impl="slow"), AssertionError, "impl is 'slow'"),
        (lambda: SelfMultiheadAttn(8, 2, dropout=1.5), ValueError, "probability"),
        (lambda: SelfMultiheadAttn(8, 2)(X[0], X, X), RuntimeError, "query has shape"),
        (lambda: SelfMultiheadAttn(8, 2)(X.half(), X, X), RuntimeError, "has dtype"),
        (lambda: EncdecMultiheadAttn(8, 2)(X, X[:, :1], X), RuntimeError, "batch of 1"),
        (lambda: SelfMultiheadAttn(8, 2)(X, X, X, torch.ones(1, 5)), RuntimeError, r"\(batch, keys\) = \(2, 5\)"),
        (lambda: SelfMultiheadAttn(8, 2)(X, X, X, attn_mask=torch.ones(2, 5, 5)), RuntimeError, "attn_mask has shape"),
        (lambda: SelfMultiheadAttn(8, 2, mask_additive=True)(X, X, X, torch.ones(2, 5).bool()), RuntimeError, "added"),
        (lambda: fast_mask_softmax_dropout_func(True, 2, X, None, False, 0.0), RuntimeError, "2 heads"),
        (lambda: fast_mask_softmax_dropout_func(True, 5, X, X[0], False, 0.0), RuntimeError, "pad_mask has shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("kind", ["none", "hiding", "additive"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_mask_softmax(device, kind, dtype):
    hidden = torch.tensor([[0, 0, 1, 0, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], dtype=torch.uint8) * (kind != "none")
    shift = torch.where(hidden.bool(), -torch.inf, torch.randn(3, 5) * (kind == "additive"))
    mask = (
        None
        if kind == "none"
        else hidden.to(device)
        if kind == "hiding"
        else shift.to(device, copy=True).requires_grad_()
    )

    def exact(scores):
        weights = (scores.view(3, 2, 4, 5) + shift[:, None, None]).exp()
        return (weights / weights.sum(3, keepdim=True).clamp(min=1e-30)).view(6, 4, 5)

    def function(scores):
        return fast_mask_softmax_dropout_func(False, 2, scores, mask, kind == "additive", 0.5)

    scores = torch.randn(6, 4, 5).to(device, dtype)
    assert assert_matches(function, exact, [scores], 3, "transposed").dtype == dtype
    assert not function(scores).requires_grad


def test_mask_softmax_dropout_under_autocast(device):
    with torch.autocast(device.type, torch.bfloat16):
        out = fast_mask_softmax_dropout_func(True, 2, torch.zeros(4, 64, 32, device=device), None, False, 0.75)
    assert out.dtype == torch.bfloat16 and out.unique().tolist() == [0, 4 / 32]
    assert (out == 0).float().mean().item() == pytest.approx(0.75, abs=0.03)


def test_no_host_sync_and_cuda_graph(gpu):
    module = SelfMultiheadAttn(64, 2, bias=True, include_norm_add=True).to(gpu, torch.float16)
    x, mask = torch.randn(32, 2, 64, device=gpu).half().requires_grad_(), torch.eye(2, 32, device=gpu)

    def step():
        return torch.autograd.grad(module(x, x, x, mask)[0].square().sum(), x)[0]

    result = replayed(step, x.neg_)
    with no_host_sync():
        want = step()
    assert_close(result, want, 2)
