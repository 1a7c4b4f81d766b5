"""The formulas, on fresh CPU traces."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from apex import pyprof
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedAdam, FusedSGD
from apex.pyprof._costs import registry
from apex.pyprof._read import load
from apex.pyprof._show.wording import params_text
from apex.transformer.functional.fused_softmax import scaled_upper_triang_masked_softmax
from support.pyprof import traced

sizes = st.integers(2, 7)


def leaf(*shape):
    return torch.rand(shape, requires_grad=True)


def matrix_flops(step, folder):
    return sum(
        row.flops for row in traced(step, folder, stacks=False) if row.operation.family in registry.MATRIX_FAMILIES
    )


def counted(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


PRODUCTS = [
    lambda b, m, n, k: F.linear(leaf(b, n, k), leaf(m, k), leaf(m)),
    lambda b, m, n, k: F.linear(leaf(n, b, k).transpose(0, 1), leaf(m, k), leaf(m)),
    lambda b, m, n, k: leaf(n, k).mm(torch.rand(k, m)),
    lambda b, m, n, k: leaf(b, 1, n, k) @ leaf(2, k, m),
    lambda b, m, n, k: torch.baddbmm(leaf(m), leaf(b, n, k), leaf(b, k, m)),
    lambda b, m, n, k: torch.einsum("bnk,bmk->bnm", leaf(b, n, k), leaf(b, m, k)),
    lambda b, m, n, k: torch.nn.GRUCell(k, m)(leaf(n, k), leaf(n, m)),
]


@given(st.sampled_from(PRODUCTS), sizes, sizes, sizes, sizes, st.booleans())
def test_products_agree_with_the_flop_counter(tmp_path, product, b, m, n, k, autocast):
    def step():
        with torch.autocast("cpu", enabled=autocast):
            result = product(b, m, n, k)
        result.sum().backward()

    assert matrix_flops(step, tmp_path) == counted(step) > 0


@given(st.integers(1, 3), st.booleans(), st.tuples(*[st.integers(1, 2)] * 4), st.booleans(), st.booleans())
def test_convolutions_agree_with_the_flop_counter(tmp_path, rank, transposed, settings, input_gradient, autocast):
    stride, padding, dilation, groups = settings
    kind = getattr(torch.nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(4, 6, (3, 2, 1)[:rank], stride, padding, dilation=dilation, groups=groups)
    x = torch.rand(2, 4, *(7, 6, 5)[:rank], requires_grad=input_gradient)

    def forward():
        with torch.autocast("cpu", enabled=autocast and rank == 2 and not transposed):
            return layer(x)

    assert matrix_flops(forward, tmp_path) == counted(forward) > 0
    # For the gradient of a grouped weight, the counter forgets to divide by the groups.
    both = matrix_flops(lambda: forward().sum().backward(), tmp_path)
    assert both == (2 + input_gradient) * counted(forward)
    assert groups > 1 or both == counted(lambda: forward().sum().backward())


@given(sizes, sizes, sizes, sizes, st.booleans())
def test_attention_agrees_with_the_flop_counters_formula(tmp_path, batch, heads, queries, keys, causal):
    q, k, v = (leaf(batch, heads, length, 8) for length in (queries, keys, keys))
    flops = matrix_flops(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal).sum().backward(), tmp_path)
    shapes = q.shape, k.shape, v.shape
    assert flops * (1 + causal) == sdpa_flop_count(*shapes) + sdpa_backward_flop_count(q.shape, *shapes)


X, INDEX, IMAGE = torch.rand(4, 6), torch.tensor([0, 2, 3]), torch.rand(2, 4, 5, 5)
MASK, HALVES, T = X > 0.5, X.half(), "T=(4,6),fp32,"
# 24 elements of 4 bytes
FORWARD = {
    "linear": (lambda: F.linear(X, X[:3]), "M=3,N=4,K=6,fp32,", 144, 4 * (12 + 18 + 24)),
    "bmm": (lambda: torch.bmm(IMAGE[0], IMAGE[1, :, :, :3]), "B=4,M=3,N=5,K=5,fp32,", 600, 16 * (15 + 15 + 25)),
    "matmul": (lambda: IMAGE @ IMAGE, "A=(2,4,5,5),B=(2,4,5,5),fp32,", 2000, 4 * 8 * 75),
    "conv1d": (
        lambda: F.conv1d(IMAGE[0], IMAGE[:, 0, :, :2], stride=2),
        "N=4,C=5,H=1,W=5,K=2,P=1,Q=2,R=1,S=2,ph=0,pw=0,U=1,V=2,dh=1,dw=1,g=1,fp32,",
        2 * 4 * 2 * 2 * 5 * 2,
        4 * (100 + 20 + 16),
    ),
    "add": (lambda: X + X[0], "T=[(4,6),(6,)],fp32,", 24, 4 * 54),
    "mul": (lambda: HALVES * 2, "T=[(4,6)],fp16,", 24, 96),
    "div": (lambda: HALVES / X, "T=[(4,6),(4,6)],fp32,fp16,", 24, 240),
    "fmod": (lambda: X.fmod(X), "T=[(4,6),(4,6)],fp32,", 48, 288),
    "tanh": (X.tanh, "T=[(4,6)],fp32,", 96, 192),
    "atan": (X.atan, "T=[(4,6)],fp32,", 480, 192),
    "relu": (X.relu, T, 24, 192),
    "gelu": (lambda: F.gelu(X), T, 192, 192),
    "softmax": (lambda: X.softmax(1), T, 72, 288),
    "log_softmax": (lambda: X.log_softmax(1), T, 96, 288),
    "batch_norm": (lambda: F.batch_norm(X, None, None, training=True), T, 192, 384),
    "layer_norm": (lambda: F.layer_norm(X, (6,)), T, 192, 192),
    "group_norm": (lambda: F.group_norm(X, 2), T, 192, 192),
    "dropout": (lambda: F.dropout(X), T, 120, 192),
    "sum": (X.sum, T, 24, 96),
    "mean": (X.mean, T, 25, 96),
    "linalg_vector_norm": (lambda: torch.linalg.vector_norm(X), T, 49, 96),
    "mse_loss": (lambda: F.mse_loss(X, X, reduction="none"), "T=(4,6),red=none,fp32,", 72, 288),
    "embedding": (lambda: F.embedding(INDEX, X), "I=(3,),E=(4,6),fp32,", 0, 24 + 144),
    "to": (X.bfloat16, "T=(4,6),fp32,bf16,", 0, 144),
    "cat": (lambda: torch.cat([X.half(), HALVES]), "T=[(4,6),(4,6)],fp16,", 0, 192),
    "contiguous": (X.t().contiguous, "T=(6,4),fp32,", 0, 192),
    "index_select": (lambda: X.index_select(1, INDEX), "T=(4,6),D=1,I=3,fp32,", 0, 96 + 24),
    "masked_select": (lambda: X.masked_select(MASK), T, 0, 216),
    "nonzero": (X.nonzero, T, 0, 96 + 384),
    "any": (MASK.any, "T=(4,6),bool,", 0, 24),
    "randperm": (lambda: torch.randperm(10), "N=10,int64,", 30, 80),
    "max_pool2d": (
        lambda: F.max_pool2d(IMAGE, 2, ceil_mode=True),
        "T=(2,4,5,5),window=(2,2),fp32,",
        288,
        800 + 72 * 12,
    ),
    "avg_pool2d": (lambda: F.avg_pool2d(IMAGE, 3, 1), "T=(2,4,5,5),window=(3,3),fp32,", 648, 800 + 288),
    "cumsum": (lambda: X.cumsum(0), "T=[(4,6)],fp32,", 0, 0),
}


@pytest.mark.parametrize("op", FORWARD)
def test_forward_costs(tmp_path, op):
    function, *expected = FORWARD[op]
    (row,) = [row for row in traced(function, tmp_path) if row.operation.op == op]
    assert [params_text(row.operation.cost), row.flops, row.bytes] == expected


BACKWARD = {
    "linear": (
        lambda x: F.linear(x, leaf(3, 6), leaf(3)),
        [("M=6,N=4,K=3,fp32,", 144, 216), ("M=6,N=3,K=4,fp32,", 144, 216), ("M=3,N=4,fp32,", 12, 96)],
    ),
    "relu": (F.relu, [(T, 24, 288)]),
    "softmax": (lambda x: x.softmax(1), [(T, 72, 480)]),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), [(T, 192, 480)]),
    "mse_loss": (lambda x: F.mse_loss(x, X), [("T=(4,6),red=mean,fp32,", 72, 288)]),
    "embedding": (lambda x: F.embedding(INDEX, x), [("I=(3,),E=(4,6),fp32,", 0, 24 + 216)]),
}


@pytest.mark.parametrize("op", BACKWARD)
def test_backward_costs(tmp_path, op):
    function, expected = BACKWARD[op]
    rows = traced(lambda: (y := function(leaf(4, 6))).backward(torch.ones_like(y)), tmp_path)
    rows = [row for row in rows if row.operation.context[:3:2] == ("bprop", (op,)) and row.bytes]
    rows = [row for row in rows if row.name != "aten::zero_"]
    assert [(params_text(row.operation.cost), row.flops, row.bytes) for row in rows] == expected


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_a_cells_products_are_told_apart_when_their_shapes_are_alike(tmp_path, kind):
    cell = kind(6, 6)
    cell.weight_ih.requires_grad_(False)  # so the only product in backward is the recurrent one
    rows = traced(lambda: cell(X)[0].sum().backward(), tmp_path)
    found = [
        (r.operation.context.direction, r.operation.cost.params["gemm"]) for r in rows if "mm" in r.name and r.flops
    ]
    assert sorted(found) == [("bprop", "recur"), ("fprop", "layer"), ("fprop", "recur")]


def test_pytorchs_fused_adam(tmp_path):
    weight = leaf(4, 6)
    weight.grad = X.clone()
    (row,) = [row for row in traced(torch.optim.Adam([weight], fused=True).step, tmp_path) if "fused" in row.name]
    assert (row.flops, row.bytes) == (0, 7 * 96)


def test_a_collective_costs_its_bytes(tmp_path, one_rank):
    x = X.double()
    rows = traced(lambda: torch.distributed.all_reduce(x.neg_()), tmp_path)
    assert [(row.operation.op, row.bytes) for row in rows if row.operation.family == "collective"] == [
        ("allreduce_", 192)
    ]


def our_costs(step, folder):
    """From a plain torch.profiler, and after a first run, so that the launches are replayed."""
    step()
    with torch.profiler.profile(record_shapes=True) as profiler:
        step()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    operations = {row.operation: None for row in load(str(folder / "trace.json")) if row.operation.mod == "apex"}
    return {(o.op, o.context.direction): o.cost[:2] for o in operations}


def test_our_layers_are_named_and_costed(kernel_device, tmp_path):
    x = torch.rand(1, 1, 16, 16, device=kernel_device, dtype=torch.float16, requires_grad=True)
    norm, labels = FusedLayerNorm(16).to(x), torch.zeros(16, dtype=torch.long, device=kernel_device)

    def step():
        y = scaled_upper_triang_masked_softmax(norm(x), None, 1.0)
        SoftmaxCrossEntropyLoss.apply(y.view(16, 16), labels).sum().backward()

    costs = our_costs(step, tmp_path)
    assert costs["row_norm", "fprop"] == (8 * 256, 2 * 512 + 2 * 32 + 2 * 64)
    assert costs["row_norm", "bprop"][0] == 8 * 256 and costs["row_norm", "bprop"][1] > 3 * 512
    assert costs["scaled_softmax", "fprop"] == (3 * 256, 256 + 512)
    assert costs["scaled_softmax", "bprop"] == (3 * 256, 2 * 256 + 512)
    assert costs["cross_entropy", "fprop"] == (4 * 256, 512 + 16 * (8 + 3 * 4))
    rms = FusedRMSNorm(16).to(x)
    assert our_costs(lambda: rms(x), tmp_path)["row_norm", "fprop"][0] == 4 * 256


@pytest.mark.parametrize(("kind", "rule", "passes"), [(FusedAdam, "adam", 7), (FusedSGD, "sgd", 3)])
def test_a_multi_tensor_rule_is_costed_by_the_lists_that_it_reads_and_writes(
    kernel_device, tmp_path, kind, rule, passes
):
    weights = [torch.rand(size, device=kernel_device, requires_grad=True) for size in (5, 3000, 17)]
    for weight in weights:
        weight.grad = torch.rand_like(weight)
    assert our_costs(kind(weights, lr=0.1).step, tmp_path) == {(rule, "fprop"): (0, passes * 4 * 3022)}


def test_launches_open_no_range_without_a_profiler(kernel_device, monkeypatch, launches):
    monkeypatch.setattr("apex._kernels.launch.launcher.launch_range", None)
    norm = FusedLayerNorm(6).to(kernel_device)
    for _ in range(2):
        norm(X.to(kernel_device))
    assert launches == ["_row_norm_forward"] * 2


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x


def test_a_users_formula_covers_what_its_operator_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FORMULAS", dict(registry.FORMULAS))
    pyprof.register_formula("Square", lambda call: pyprof.Cost(7 * call.args[0].numel, 5, {"n": 24}))
    (row,) = traced(lambda: Square.apply(X), tmp_path)
    assert (row.operation.op, row.flops, row.bytes, params_text(row.operation.cost)) == ("Square", 168, 5, "n=24,fp32,")
    pyprof.register_formula("Square", lambda call: call.args[9])
    with pytest.warns(RuntimeWarning, match="formula for Square failed"):
        assert traced(lambda: Square.apply(X), tmp_path)[0].flops == 0
    with pytest.raises(TypeError, match="name and a function"):
        pyprof.register_formula("Square", 3)


specs = st.builds(
    pyprof.TensorSpec, st.lists(st.integers(0, 3), max_size=4).map(tuple), st.sampled_from(["float16", "?"])
)
values = st.one_of(
    specs, specs, st.lists(specs, max_size=2), st.integers(-1, 2), st.none(), st.just((1, 0)), st.floats()
)


@given(st.lists(values, max_size=16))
def test_no_arguments_make_a_formula_fail(arguments):
    for name, formula in (registry.FORMULAS | registry.BY_PREFIX).items():
        cost = registry.cost_of(pyprof.Call(name, tuple(arguments)), formula.function)
        assert type(cost.flops) is type(cost.bytes) is int and min(cost[:2]) >= 0
