import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fused_rotary_positional_embedding as extension
from apex.transformer.functional import fused_rope
from apex.transformer.functional.fused_rope import fused_apply_rotary_pos_emb as rope
from apex.transformer.functional.fused_rope import fused_apply_rotary_pos_emb_2d as rope_2d
from apex.transformer.functional.fused_rope import fused_apply_rotary_pos_emb_cached as rope_cached
from apex.transformer.functional.fused_rope import fused_apply_rotary_pos_emb_thd as rope_thd
from support import FLOATS, assert_close, no_host_sync


def formula(x, cos, sin=None):
    cos, sin = (cos.double().cos(), cos.double().sin()) if sin is None else (cos.double(), sin.double())
    r = cos.shape[-1]
    turned = torch.cat((-x[..., r // 2 : r], x[..., : r // 2]), -1)
    return torch.cat((x[..., :r] * cos + turned * sin, x[..., r:]), -1)


def differentiate(function, x, dy):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y, x, dy)[0]


def check(function, reference, x, dy=None):
    dy = torch.randn_like(x) if dy is None else dy
    got = differentiate(function, x, dy)
    for ours, want in zip(got, differentiate(reference, x.double(), dy.double())):
        assert ours.dtype == x.dtype
        assert_close(ours, want)
    return got[0]


def scattered(shape, order, offset, device, dtype):
    """Random values whose dimensions lie in memory in `order`, with gaps if there is an `offset`."""
    stored = torch.randn([shape[d] + offset for d in order]).to(device, dtype)[(slice(offset, None),) * len(shape)]
    return stored.permute([order.index(d) for d in range(len(shape))])


ORDERS = st.sampled_from([[0, 1, 2, 3], [1, 2, 0, 3], [3, 0, 2, 1]])


@given(
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 3), st.sampled_from([1, 5, 32])),
    features=st.sampled_from([(2, 2), (7, 4), (12, 0), (72, 32), (96, 96), (128, 128)]),
    orders=st.tuples(ORDERS, ORDERS),
    offset=st.integers(0, 1),
    dtype=st.sampled_from(FLOATS),
    transposed=st.booleans(),
    cached=st.booleans(),
)
def test_matches_the_formula(device, sizes, features, orders, offset, dtype, transposed, cached):
    torch.manual_seed(0)
    x, dy = (scattered((*sizes, features[0]), order, offset, device, dtype) for order in orders)
    shape, table_dtype = (sizes[0], 1, 1, features[1]), dtype if cached else torch.float32
    tables = [scattered(shape, orders[1], offset, device, table_dtype) for _ in range(1 + cached)]
    y = check(lambda x: (rope_cached if cached else rope)(x, *tables, transposed), lambda x: formula(x, *tables), x, dy)
    assert (y.transpose(0, 1) if transposed else y).is_contiguous()


@given(lengths=st.lists(st.integers(0, 9), min_size=1, max_size=9), padding=st.integers(0, 2), heads=st.integers(1, 2))
def test_packed_sequences(device, lengths, padding, heads):
    torch.manual_seed(0)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    positions = [position for length in lengths for position in range(length)] + [0] * padding
    angles = torch.randn(9, 1, 1, 6, device=device)
    x = scattered((len(positions), heads, 10), [1, 0, 2], 1, device, torch.float16)
    check(lambda x: rope_thd(x, bounds, angles), lambda x: formula(x, angles[positions, 0]), x)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 5), (6, 2)])
def test_images(device, height, width):
    tables = [torch.randn(1, length, 1, 12, device=device)[..., ::2] for length in (6, 7, 5, 8)]
    token = torch.arange(height * width, device=device)

    def reference(x):
        by_row = formula(x[..., :6], *(table[:, token // width] for table in tables[:2]))
        return torch.cat((by_row, formula(x[..., 6:], *(table[:, token % width] for table in tables[2:]))), -1)

    x = scattered((2, height * width, 3, 12), [0, 2, 1, 3], 1, device, torch.bfloat16)
    assert check(lambda x: rope_2d(x, height, width, *tables), reference, x).is_contiguous()


def test_long_context_angles_an_expanded_gradient_and_autocast(device):
    x, angles = torch.randn(4, 2, 3, 8, device=device), torch.rand(4, 1, 1, 8, device=device) * 1e7
    with torch.autocast(device.type, torch.bfloat16):
        check(lambda x: rope(x, angles), lambda x: formula(x, angles), x, x.new_ones(()).expand_as(x))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((0, 2, 3, 8), None), ((4, 0, 3, 8), None), ((2, 1, 1, 4100), None), ((4, 2, 3, 8), float)]
)
def test_empty_wide_and_float64(device, shape, dtype):
    angles = torch.randn(shape[0], 1, 1, shape[3], device=device)
    check(lambda x: rope(x, angles), lambda x: formula(x, angles), torch.randn(shape, device=device, dtype=dtype))


def test_tables_get_no_gradient_and_second_derivatives_are_right(device):
    x = torch.randn(4, 2, 3, 8, device=device, requires_grad=True)
    angles = torch.randn(4, 1, 1, 6, device=device, requires_grad=True)

    def slope(function):
        return lambda x: torch.autograd.grad(function(x, angles).pow(3).sum(), x, create_graph=True)[0]

    check(slope(rope), slope(formula), x)
    rope(x, angles).sum().backward()
    assert angles.grad is None
    assert not extension.forward(x, angles, False).requires_grad


@pytest.mark.parametrize("form", ["", "Cached", "THD", "2D"])
def test_functions_compile_and_batch(kernel_device, form):
    torch.compiler.reset()
    x, table = torch.randn(4, 4, 2, 8, device=kernel_device), torch.randn(4, 1, 1, 4, device=kernel_device)
    x, *arguments = {
        "": (x, table),
        "Cached": (x, table, table + 1, True),
        "THD": (x[:, 0], torch.tensor([0, 1, 4], dtype=torch.int32, device=kernel_device), table),
        "2D": (x, 2, 2, *[table.transpose(0, 1) + i for i in range(4)]),
    }[form]
    function = getattr(fused_rope, f"FusedRoPE{form}Func")

    def call(x):
        return function.apply(x, *arguments)

    want = differentiate(call, x, x)
    for other in (torch.compile(call, fullgraph=True, backend="aot_eager"), lambda x: torch.vmap(call)(x[None])[0]):
        assert_close(torch.stack(differentiate(other, x, x)), torch.stack(want))


def test_batched_gradients(kernel_device):
    x, angles = torch.randn(2, 1, 1, 4, device=kernel_device), torch.randn(2, 1, 1, 4, device=kernel_device)
    got, want = (torch.autograd.functional.jacobian(lambda x: rope(x, angles), x, vectorize=v) for v in (True, False))
    assert_close(got, want)


def test_a_table_too_short_for_a_packed_sequence_gives_nan_where_it_cannot_be_checked(device, monkeypatch):
    monkeypatch.setattr("apex._ops.rope.layouts._check_bounds", lambda *arguments: None)
    bounds = torch.tensor([0, 1, 5], dtype=torch.int32, device=device)
    y = rope_thd(torch.ones(5, 1, 4, device=device), bounds, torch.zeros(3, 1, 1, 4, device=device))
    assert (y[:4] == 1).all() and y[4].isnan().all()


X, TABLE = torch.ones(4, 2, 3, 8), torch.ones(4, 1, 1, 8)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: rope(X[0], TABLE), "sequence, batch"),
        (lambda: rope(X.long(), TABLE), "floating-point"),
        (lambda: rope(X, TABLE[:3]), "freqs has shape"),
        (lambda: rope(X, TABLE[..., :3]), "even number"),
        (lambda: rope(X[..., :4], TABLE), "at most 4"),
        (lambda: rope(X, TABLE.to("meta")), "is on meta"),
        (lambda: rope_cached(X, TABLE, TABLE[..., :4]), "sin has shape"),
        (lambda: rope_thd(X[:, 0], torch.tensor([0.0, 4]), TABLE), "int32"),
        (lambda: rope_thd(X[:, 0], torch.tensor([0, 3, 2, 4]), TABLE), "must rise"),
        (lambda: rope_thd(X[:, 0], torch.tensor([0, 4]), TABLE[:3]), "longest sequence"),
        (lambda: rope_2d(X, 2, 2, *[torch.ones(1, 2, 1, 4)] * 4), "img_h is 2"),
        (lambda: rope_2d(X, 1, 2, *[torch.ones(1, 1, 1, 4)] * 4), "cos_w has shape"),
        (lambda: extension.forward_2d(X, *[torch.ones(1, 2, 1, 4)] * 4), "img_h, img_w"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(RuntimeError, match=words):
        call()


def test_no_syncs_and_a_cuda_graph_follows_the_boundaries(gpu):
    x, angles = torch.randn(500, 32, 128, device=gpu).bfloat16(), torch.randn(500, 1, 1, 128, device=gpu)
    bounds = torch.tensor([0, 100, 500], dtype=torch.int32, device=gpu)
    arguments = (lambda x: rope_thd(x, bounds, angles), x, x)
    differentiate(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = differentiate(*arguments)
    bounds[1] = 333
    with no_host_sync():
        want = differentiate(*arguments)
    graph.replay()
    assert all(map(torch.equal, got, want))


@pytest.mark.huge
@pytest.mark.parametrize("transposed", [False, True])
def test_over_two_billion_elements(gpu, transposed):
    x = torch.randn(4200, 128, 32, 128, device=gpu, dtype=torch.bfloat16)
    angles = torch.randn(4200, 1, 1, 128, device=gpu)
    assert_close(rope(x, angles, transposed)[-2:], formula(x[-2:].double(), angles[-2:]))
