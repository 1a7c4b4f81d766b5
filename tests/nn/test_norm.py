"""Layer norm and RMS norm of `apex.nn`, with their gates, groups and dtypes."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from apex.nn import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm
from apex.nn.functional import layer_norm, rms_norm
from support import FLOATS, assert_close, no_host_sync, saved_tensors
from support.accesses import accesses_stay_inside
from support.norms import LAYOUTS, assert_same_gradients, doubles, leaf, norm_formula

F32, F16, BF16 = FLOATS
MODULES = {LayerNorm: torch.nn.LayerNorm, RMSNorm: torch.nn.RMSNorm}
MODULES |= {AddLayerNorm: torch.nn.LayerNorm, AddRMSNorm: torch.nn.RMSNorm}


def formula(x, gate, weight, gate_first=False, **options):
    factor = 1 if gate is None else gate * gate.sigmoid()
    return norm_formula(x * factor, weight, **options) if gate_first else norm_formula(x, weight, **options) * factor


def check(x, gate, weight, layout="dense", **options):
    laid = [None if t is None else LAYOUTS[layout](t) for t in (x, gate)]
    y = rms_norm(laid[0], x.shape[-1], weight, 1e-5, gate=laid[1], output_dtype="input", **options)
    want = formula(*(references := doubles(x, gate, weight)), **options)
    assert y.dtype == x.dtype
    assert_close(y, want)
    assert_same_gradients([y], (x, gate, weight), [want], references)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 3), st.sampled_from([7, 20, 128, 768])),
    st.sampled_from(FLOATS),
    st.sampled_from([None, F32, "alike"]),
    st.sampled_from(list(LAYOUTS)),
    st.fixed_dictionaries({"zero_centered": st.booleans(), "gate_first": st.booleans()}),
)
def test_any_gate_groups_layout_and_dtypes(device, sizes, dtype, weight_dtype, layout, options):
    batch, length, groups, size = sizes
    x, gate = [leaf(device, batch, length, groups * size, dtype=dtype) for _ in range(2)]
    weight = weight_dtype and leaf(device, groups * size, dtype=dtype if weight_dtype == "alike" else F32)
    check(x, gate, weight, layout, group_size=size if groups > 1 else None, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_gated", [False, True])
def test_very_short_rows_in_groups(dtype, is_gated, device):
    x, gate = leaf(device, 1, 700, 16, dtype=dtype), leaf(device, 1, 700, 16, dtype=dtype) if is_gated else None
    check(x, gate, leaf(device, 16, dtype=dtype), group_size=8, gate_first=True)


@pytest.mark.parametrize(("width", "gate_first"), [(8192, True), (8200, True), (16384, False), (16392, False)])
def test_on_either_side_of_what_registers_hold(width, gate_first, device):
    check(leaf(device, 1, 3, width), leaf(device, 1, 3, width), leaf(device, width), gate_first=gate_first)


@pytest.mark.parametrize("group_size", [None, 4])
def test_several_normalised_dimensions(group_size, device):
    x, weight, gate = leaf(device, 5, 3, 8), leaf(device, 3, 8), leaf(device, 3, 8)
    y = rms_norm(x, (3, 8), weight, 1e-5, gate=gate.expand(5, 3, 8), group_size=group_size)
    references = doubles(x, gate, weight)
    want = formula(*[t.flatten(-2) for t in references], group_size=group_size).view(5, 3, 8)
    assert_close(y, want)
    assert_same_gradients([y], (x, gate, weight), [want], references)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("has_weight", "has_bias"), list(itertools.product([False, True], repeat=2)))
def test_layer_norm(dtype, has_weight, has_bias, device):
    """Cohere's has no bias."""
    x, weight, bias = leaf(device, 5, 40, dtype=dtype), leaf(device, 40, dtype=dtype), leaf(device, 40, dtype=dtype)
    leaves = (x, weight if has_weight else None, bias if has_bias else None)
    y = layer_norm(x, 40, *leaves[1:], zero_centered=True)
    want = norm_formula(*(references := doubles(*leaves)), centred=True, zero_centered=True)
    assert_close(y, want)
    assert_same_gradients([y], leaves, [want], references)


FAMILIES = {
    "Llama": ({"output_dtype": "promoted"}, lambda n, x, w: w * n.to(x.dtype)),
    "OLMo 2": ({"output_dtype": "input"}, lambda n, x, w: (w * n).to(x.dtype)),
    "Gemma": ({"output_dtype": "input", "zero_centered": True}, lambda n, x, w: ((1 + w.float()) * n).to(x.dtype)),
    "T5": ({"output_dtype": "weight"}, lambda n, x, w: w * n.to(w.dtype)),
    "fixed": ({"output_dtype": F16}, lambda n, x, w: (w * n).half()),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("autocast", [False, True])
def test_each_familys_dtypes(family, autocast, device):
    options, theirs = FAMILIES[family]
    for dtypes in itertools.product([F32, BF16], repeat=2):
        x, weight = leaf(device, 3, 16, dtype=dtypes[0]), leaf(device, 16, dtype=dtypes[1])
        with torch.autocast(device.type, BF16, autocast):
            y = rms_norm(x, 16, weight, 1e-5, **options)
            assert y.dtype == theirs(norm_formula(x.float()), x, weight).dtype
        assert_close(y, norm_formula(*doubles(x, weight), zero_centered=family == "Gemma"))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "autocast"),
    [(F16, F16, False), (BF16, F32, False), (F32, F32, True), (BF16, F32, True), (BF16, BF16, True)],
)
def test_the_default_dtype_and_eps_are_pytorchs(kind, dtype, weight_dtype, autocast, device):
    x, theirs = leaf(device, 3, 16, dtype=dtype), MODULES[kind](16, device=device, dtype=weight_dtype)
    ours = kind(16, device=device, dtype=weight_dtype)
    with torch.autocast(device.type, BF16, autocast):
        y = ours(x * 1e-3) if kind in (LayerNorm, RMSNorm) else ours(x * 1e-3, x * 0)[0]
        try:
            want = theirs(x * 1e-3)
        except RuntimeError:  # on a GPU, it refuses mixed dtypes
            want = theirs(x.float() * 1e-3).to(dtype)
    assert y.dtype == want.dtype
    assert_close(y, want, 2)


@pytest.mark.parametrize("kind", MODULES)
def test_modules_are_pytorchs_with_options(kind):
    ours, theirs = kind(8, zero_centered=True, output_dtype="input"), MODULES[kind](8)
    assert isinstance(ours, MODULES[kind])
    assert not ours.weight.any()
    assert repr(ours) == f"{kind.__name__}({theirs.extra_repr()}, zero_centered=True, output_dtype='input')"
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 8)
    for same in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), torch.fx.symbolic_trace(ours):
        extra = {AddLayerNorm: (None, None), AddRMSNorm: (None, None), RMSNorm: (None,)}.get(kind, ())
        y = same(x, *extra)
        assert_close(y[0] if isinstance(y, tuple) else y, 2 * theirs(x))
    empty = kind(8, device="meta", zero_centered=True).to_empty(device="cpu")
    empty.reset_parameters()
    assert not empty.weight.any()
    assert list(kind(8, elementwise_affine=False, zero_centered=True).parameters()) == []


def test_the_module_passes_on_its_gate_and_groups(device):
    norm, x, gate = RMSNorm(16, 1e-5, gate_first=True, group_size=4).to(device), *leaf(device, 2, 3, 16)
    assert_close(norm(x, gate), formula(*doubles(x, gate, norm.weight), gate_first=True, group_size=4))


@pytest.mark.parametrize("frozen", range(3))
def test_a_frozen_tensor(frozen, device):
    leaves = [leaf(device, 2, 3, 16), leaf(device, 2, 3, 16), leaf(device, 16)]
    leaves[frozen].requires_grad_(False)
    check(*leaves)


def test_an_extreme_gate(device):
    gate = torch.tensor([[[-1e4, -100, -20, 0, 20, 100, 1e4, 1]]], device=device, requires_grad=True)
    check(leaf(device, 1, 1, 8), gate, leaf(device, 8))


@pytest.mark.parametrize("group_size", [None, 4])
def test_no_rows(group_size, device):
    x, gate, weight = leaf(device, 2, 0, 8), leaf(device, 2, 0, 8), leaf(device, 8)
    rms_norm(x, 8, weight, gate=gate, group_size=group_size).sum().backward()
    assert x.grad.shape == gate.grad.shape == x.shape
    assert weight.grad.tolist() == [0] * 8


@pytest.mark.parametrize("gate_first", [False, True])
def test_nothing_is_overwritten_and_backward_repeats(gate_first, device):
    x, gate, weight, grad = tensors = leaf(device, 5, 24), leaf(device, 5, 24), leaf(device, 24), leaf(device, 5, 24)
    before = [tensor.clone() for tensor in tensors]
    y = rms_norm(x, 24, weight, gate=gate, gate_first=gate_first)
    first, second = [torch.autograd.grad(y, tensors[:3], grad, retain_graph=True) for _ in range(2)]
    assert all(map(torch.equal, (*tensors, *first), (*before, *second)))


@pytest.mark.parametrize("gate_first", [False, True])
def test_second_derivative(gate_first, device):
    def curvature(function, *leaves):
        slopes = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    leaves = (leaf(device, 3, 16), leaf(device, 3, 16), leaf(device, 16))
    options = {"gate_first": gate_first, "group_size": 8}
    found = curvature(lambda x, gate, weight: rms_norm(x, 16, weight, 1e-5, gate=gate, **options), *leaves)
    for got, want in zip(found, curvature(lambda *tensors: formula(*tensors, **options), *doubles(*leaves))):
        assert_close(got, want, 4)  # each of four passes rounds


def test_it_keeps_only_its_inputs_and_launches_three_kernels(kernel_device, launches):
    x, wide, weight = leaf(kernel_device, 6, 32), leaf(kernel_device, 6, 96), leaf(kernel_device, 32)
    y, saved = saved_tensors(lambda: rms_norm(x, 32, weight, gate=wide[:, :32], group_size=16))
    y.sum().backward()
    assert [t.data_ptr() for t in saved[:3]] == [t.data_ptr() for t in (x, wide, weight)]
    assert [t.shape for t in saved[3:]] == [(12,)]
    assert launches[-3:] == ["_gated_row_norm_forward", "_gated_row_norm_backward", "_column_sums"]
    assert sum("row_norm" in name for name in launches) == 2


def test_a_gate_that_is_a_slice_is_read_where_it_lies(kernel_device):
    x, wide = leaf(kernel_device, 2, 3, 20), leaf(kernel_device, 2, 3, 64)
    with accesses_stay_inside(kernel_device) as loaded:
        rms_norm(x, 20, leaf(kernel_device, 20), gate=wide[..., 44:], group_size=5).sum().backward()
    assert wide[1, 2, 63].data_ptr() in loaded


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gate": torch.ones(8)}, RuntimeError, r"gate has shape \(8,\), but the input's is \(2, 8\)"),
        ({"gate": torch.ones(2, 8, dtype=torch.int64)}, RuntimeError, "gate has dtype torch.int64"),
        ({"gate": torch.ones(2, 8, device="meta")}, RuntimeError, "gate is on meta"),
        ({"gate": 1.0}, TypeError, "gate is a float"),
        ({"weight": torch.ones(4), "group_size": 4}, RuntimeError, r"weight has shape \(4,\)"),
        *[({"group_size": size}, ValueError, f"group_size is {size}") for size in (0, -4, 3, 4.0)],
        *[({"output_dtype": dtype}, ValueError, "output_dtype is") for dtype in ("float32", torch.int32)],
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        rms_norm(torch.ones(2, 8), 8, **options)


@pytest.mark.parametrize(
    ("kind", "options"), [(RMSNorm, {"group_size": 3}), (LayerNorm, {"output_dtype": 16}), (AddRMSNorm, {"dropout": 2})]
)
def test_a_bad_option_is_refused_when_the_module_is_made(kind, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        kind(8, **options)


@pytest.mark.parametrize(("rows", "width", "group_size"), [(40001, 128, None), (2049, 4096, 512)])
@pytest.mark.parametrize("gate_first", [False, True])
def test_many_rows_without_a_sync(rows, width, group_size, gate_first, gpu):
    x, gate, weight = leaf(gpu, 1, rows, width, dtype=BF16), leaf(gpu, 1, rows, width, dtype=BF16), leaf(gpu, width)
    options = {"gate_first": gate_first, "group_size": group_size}
    check(x, gate, weight, **options)
    with no_host_sync():
        rms_norm(x, width, weight, gate=gate, output_dtype="input", **options).sum().backward()


@pytest.mark.huge
def test_over_two_billion_elements(gpu):
    x = torch.randn(2**21 + 3, 1024, device=gpu, dtype=BF16, requires_grad=True)
    y, (end,) = rms_norm(x, 1024, eps=1e-5, gate=x.detach(), group_size=512), doubles(x[-3:])
    want = norm_formula(end, group_size=512) * F.silu(end.detach())
    assert_close(y[-3:], want)
    grad = torch.randn_like(y)
    assert_close(torch.autograd.grad(y, x, grad)[0][-3:], torch.autograd.grad(want, end, grad[-3:].double())[0])
