import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import generic_scaled_masked_softmax_cuda
import scaled_masked_softmax_cuda
import scaled_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda
from apex.transformer import AttnMaskType
from apex.transformer.functional import FusedScaleMaskSoftmax, fused_softmax
from support import FLOATS, assert_close, saved_tensors
from support.accesses import accesses_stay_inside, addresses_of
from support.row_softmax import LAYOUTS, assert_replays_without_sync, laid_out, with_gradient

masked, causal = fused_softmax.scaled_masked_softmax, fused_softmax.scaled_upper_triang_masked_softmax
NAN = float("nan")


def future(x):
    return torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)


def formula(x, mask, scale, is_causal=False):
    scores = x.double() * scale
    if is_causal:
        scores = scores.masked_fill(future(x), float("-inf"))
    if mask is not None:
        scores = scores.masked_fill(mask.bool(), -10000.0)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    y = weights / weights.sum(-1, keepdim=True)
    return y if mask is None else y * ~mask.bool().all(-1, keepdim=True)


def gradient(dy, y, scale):
    dy, y = dy.double(), y.double()
    return scale * y * (dy - (dy * y).sum(-1, keepdim=True))


def check(x, mask, scale, is_causal=False, layout="contiguous"):
    dy = laid_out(torch.randn(x.shape).to(x), layout)
    y, dx = with_gradient(lambda x: (causal if is_causal else masked)(x, mask, scale), x, dy)
    assert y.dtype == dx.dtype == x.dtype and y.is_contiguous()
    assert_close(y, formula(x, mask, scale, is_causal))
    assert_close(dx, gradient(dy, y, scale))


def random_mask(device, *shape):
    return torch.rand(shape).to(device) < 0.3


@given(
    shape=st.tuples(*[st.integers(1, 3)] * 3, st.integers(1, 300) | st.sampled_from([128, 512, 1025])),
    shared=st.none() | st.tuples(*[st.booleans()] * 3),
    dtype=st.sampled_from(FLOATS),
    layout=LAYOUTS,
    scale=st.sampled_from([1, 0.3, -0.7, 0.0]),
)
def test_masked_matches_the_formula(device, shape, shared, dtype, layout, scale):
    torch.manual_seed(shape[3])
    mask = None
    if shared is not None:
        leading = [1 if one else size for one, size in zip(shared, shape)]
        mask = random_mask(device, *leading, shape[3] + 3 * (layout == "padded"))[..., : shape[3]]
    check(laid_out(3 * torch.randn(shape).to(device, dtype), layout), mask, scale, layout=layout)


@settings(max_examples=10)
@given(length=st.integers(1, 70) | st.sampled_from([128, 131]), dtype=st.sampled_from(FLOATS), layout=LAYOUTS)
def test_causal_matches_the_formula(device, length, dtype, layout):
    torch.manual_seed(length)
    x = 3 * torch.randn(1 if length > 70 else 2, 1, length, length).to(device, dtype)
    check(laid_out(x, layout), None, 0.3, True, layout)


@pytest.mark.parametrize("keys", [16391, 16392, 33001])
def test_rows_at_and_beyond_the_size_of_the_registers(device, keys):
    x, mask = torch.randn(1, 1, 3, keys).to(device).bfloat16(), random_mask(device, 1, 1, 3, keys)
    x[0, 0, 0, :9000], mask[0, 0, 1], mask[0, 0, 2, :-1], mask[0, 0, 2, -1] = float("-inf"), True, True, False
    check(x, mask, 0.5)


@pytest.mark.parametrize("length", [72, 131])
def test_causal_rows_that_take_several_steps(kernel_device, monkeypatch, length):
    from apex._kernels.row_softmax import scaled_softmax
    from apex._kernels.row_softmax.tiles import Tiling

    monkeypatch.setattr(scaled_softmax, "softmax_tiling", lambda width, *_: Tiling(4, width % 4 != 0, 32, 16, 2, 4))
    check(torch.randn(1, 1, length, length, device=kernel_device), None, 0.5, True)


@pytest.mark.parametrize("length", [13, 40, 131])
def test_causal_never_reads_the_masked_half_nor_leaves_its_tensors(kernel_device, length):
    x, dy = torch.randn(2, 1, length, length).half().unbind()
    with accesses_stay_inside(kernel_device) as loaded:
        y = scaled_upper_triang_masked_softmax_cuda.forward(x, 0.5)
        scaled_upper_triang_masked_softmax_cuda.backward(dy, y, 0.5)
    for tensor in (x, y, dy):
        assert addresses_of(tensor, ~future(x)) <= loaded
        assert not addresses_of(tensor, future(x)) & loaded


@pytest.mark.parametrize("keys", [7, 131, 16401])
def test_masked_never_leaves_its_tensors(kernel_device, keys):
    x, mask = torch.randn(1, 3, 1, keys).half(), random_mask("cpu", 1, 1, 1, keys)
    with accesses_stay_inside(kernel_device) as loaded:
        with_gradient(lambda x: masked(x, mask, 0.5), x, x)
    assert addresses_of(mask, torch.tensor(True)) <= loaded


def test_causal_half_is_exactly_zero_whatever_arrives(device):
    x, dy = torch.randn(2, 1, 1, 24, 24).to(device).masked_fill(future(torch.empty(24, 24)).to(device), NAN)
    x[..., 5, 2] = NAN
    for result in with_gradient(lambda x: causal(x, None, 0.5), x, dy):
        assert result[..., future(x)].eq(0).all()
        assert result.isnan().any(-1).flatten().nonzero().flatten().tolist() == [5]


def test_a_fully_masked_row_gives_zeros_but_a_row_of_low_scores_does_not(device):
    x, mask = torch.randn(1, 2, 3, 40).to(device), torch.zeros(1, 1, 3, 40, dtype=torch.uint8, device=device)
    mask[0, 0, 0], x[:, :, 1], x[:, :, 2], mask[0, 0, 2, 0] = 1, -10000.0, -20000.0, 1
    y, dx = with_gradient(lambda x: masked(x, mask, 1.0), x, torch.randn_like(x))
    assert y[:, :, 0].eq(0).all() and dx[:, :, 0].eq(0).all()
    assert_close(y, formula(x, mask, 1.0))


def test_huge_scores_a_mask_shared_by_all_keys_no_rows_and_float64(device):
    check(torch.randn(1, 1, 4, 133).to(device) * 1e37, None, 0.3)
    check(torch.randn(2, 1, 4, 9).to(device), random_mask(device, 2, 1, 4, 1), 0.3)
    check(torch.randn(0, 1, 4, 4).to(device), None, 0.3, True)
    check(torch.randn(2, 1, 4, 4).to(device).double(), None, 0.3, True)


def test_nothing_is_overwritten_and_only_the_output_is_saved(device):
    x, dy = torch.randn(2, 1, 2, 8, 8).to(device).half()
    mask = random_mask(device, 1, 1, 8, 8)
    for function in (masked, causal):
        before = x.clone(), dy.clone()
        y, saved = saved_tensors(lambda function=function: function(x.requires_grad_(), mask, 0.5))
        first, second = (torch.autograd.grad(y, x, dy, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(first, second) and all(map(torch.equal, before, (x, dy)))
        assert [tensor.data_ptr() for tensor in saved] == [y.data_ptr()]


def test_modules_and_functions_agree_and_take_a_tensor_as_scale(device):
    x, dy = torch.randn(2, 2, 2, 9, 9).to(device)
    mask, scale = random_mask(device, 2, 1, 9, 9), torch.tensor(0.3)
    for module, function, masks, is_causal in [
        (scaled_softmax_cuda, fused_softmax.ScaledSoftmax, (), False),
        (scaled_masked_softmax_cuda, fused_softmax.ScaledMaskedSoftmax, (mask,), False),
        (generic_scaled_masked_softmax_cuda, fused_softmax.GenericScaledMaskedSoftmax, (mask,), False),
        (scaled_upper_triang_masked_softmax_cuda, fused_softmax.ScaledUpperTriangMaskedSoftmax, (), True),
    ]:
        y = module.forward(x.detach().requires_grad_(), *masks, scale)
        assert not y.requires_grad
        assert_close(y, formula(x, mask if masks else None, 0.3, is_causal))
        got = with_gradient(lambda x, function=function, masks=masks: function.apply(x, *masks, 0.3), x, dy)
        assert_close(got[0], y)
        assert_close(got[1], module.backward(dy, y, scale))


def test_functions_follow_autocast(device):
    x = torch.randn(1, 2, 8, 8).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        y, dx = with_gradient(lambda x: causal(x, None, 0.5), x, x)
        assert fused_softmax.ScaledSoftmax.apply(x, 0.5).dtype == dx.dtype == torch.float32
    assert torch.equal(y, causal(x.bfloat16(), None, 0.5))
    assert_close(dx, gradient(x.bfloat16(), y, 0.5), dtype=torch.bfloat16)


def test_second_derivative(device):
    x = torch.randn(1, 2, 8, 8).to(device)

    def slope(function):
        return lambda x: torch.autograd.grad(function(x).square().sum(), x, create_graph=True)[0]

    want = with_gradient(slope(lambda x: formula(x, None, 0.5, True)), x.double(), x)[1]
    assert_close(with_gradient(slope(lambda x: causal(x, None, 0.5)), x, x)[1], want, roundings=2)


def test_compile_vmap_and_meta():
    x, mask = torch.randn(2, 4, 32, 32), random_mask("cpu", 2, 1, 32, 32)
    module = FusedScaleMaskSoftmax(True, False, AttnMaskType.causal, True, None, True, 0.5)

    def function(x):
        return module(x, None) + fused_softmax.ScaledMaskedSoftmax.apply(x, mask, 0.3)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for got, want in zip(with_gradient(compiled, x, x), with_gradient(function, x, x)):
        assert_close(got, want)
    assert_close(torch.vmap(function)(torch.stack((x, 2 * x)))[1], function(2 * x))
    assert module(x.to("meta"), None).shape == x.shape


@pytest.mark.parametrize("queries", [7, 1, 3])
def test_unfused_causal_module_masks_the_future_by_itself(device, queries):
    x = torch.randn(1, 1, 7, 7).to(device).half()
    module = FusedScaleMaskSoftmax(True, False, AttnMaskType.causal, True, None, True, 0.5)
    assert_close(module(x[:, :, -queries:], None), formula(x, None, 0.5, True)[:, :, -queries:])


def test_generic_module_is_fused_for_every_shape(device):
    x, mask = torch.randn(1, 1, 3, 5).to(device).half(), random_mask(device, 1, 1, 3, 5)
    mask[0, 0, 1] = True
    module = fused_softmax.GenericFusedScaleMaskSoftmax(True, False, True, None, True, 0.5)
    assert_close(module(x, mask), formula(x, mask, 0.5))


def test_bad_arguments_are_named(device):
    x, mask = torch.randn(2, 2, 3, 5).to(device), random_mask(device, 2, 1, 3, 5)
    for message, call in {
        "mask has shape": lambda: masked(x, mask[..., :4], 1.0),
        "mask has dtype": lambda: masked(x, mask.float(), 1.0),
        "mask is on meta": lambda: masked(x, mask.to("meta"), 1.0),
        "floating-point rows": lambda: masked(x.long(), mask, 1.0),
        "as many queries as keys": lambda: causal(x, None, 1.0),
        "grad_output has shape": lambda: scaled_softmax_cuda.backward(x[:1], x, 1.0),
        "mask_func is None": lambda: FusedScaleMaskSoftmax(0, 0, AttnMaskType.padding, 1, None, 1, None)(x, mask),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize("function", [masked, causal])
def test_no_host_sync_and_cuda_graphs(gpu, function):
    x, dy = torch.randn(2, 2, 4, 333, 333, device=gpu).bfloat16()
    mask = random_mask(gpu, 2, 1, 333, 333)
    assert_replays_without_sync(lambda x: function(x, mask, 0.5), x, dy)


@pytest.mark.huge
def test_over_two_billion_scores(gpu):
    length = 46349
    x = torch.randn(1, 1, length, length, device=gpu, dtype=torch.bfloat16)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=gpu)
    mask[0, 0, -2:] = False
    mask[0, 0, -2, -1] = True  # so the last two rows are causal
    for function in (masked, causal):
        y, dx = with_gradient(lambda x, function=function: function(x, mask, 0.5), x, x)
        assert_close(y[:, :, -2:], formula(x[:, :, -2:], mask[:, :, -2:], 0.5))
        assert_close(dx[:, :, -2:], gradient(x[:, :, -2:], y[:, :, -2:], 0.5))
