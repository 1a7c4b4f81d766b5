"""Layer norm and RMS norm against their formula in float64."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._kernels.launch.launcher import multiprocessors
from apex._ops.row_norm import operation
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.openfold_triton import LayerNormSmallShapeOptImpl
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization.fused_layer_norm import fused_layer_norm_affine, manual_rms_norm
from support import FLOATS, assert_close, no_host_sync, saved_tensors
from support.accesses import accesses_stay_inside

both_norms = pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm])


def formula(x, weight=None, bias=None, *, centred, dimensions=1, eps=1e-5, one_plus=False):
    trailing = list(range(-dimensions, 0))
    if centred:
        x = x - x.mean(trailing, keepdim=True)
    y = x / (x.square().mean(trailing, keepdim=True) + eps).sqrt()
    if weight is not None:
        y = y * (weight + one_plus)
    return y if bias is None else y + bias


def make(kind, shape, device, dtype=torch.float32, **options):
    norm = kind(shape, **options)
    with torch.no_grad():
        for name, parameter in norm.named_parameters():
            parameter += torch.rand_like(parameter) - 0.5
            if name == "weight" and not norm.use_1p:
                parameter *= torch.randn_like(parameter).sign()
    return norm.to(device, dtype)


def check(norm, x, grad=None, roundings=1):
    leaves = [x.requires_grad_(), *norm.parameters()]
    y = norm(x)
    assert y.is_contiguous() and y._base is None
    grad = torch.randn_like(y) if grad is None else grad
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    dimensions = len(getattr(norm, "normalized_shape", [0]))
    want = formula(*exact, centred=hasattr(norm, "bias"), dimensions=dimensions, one_plus=norm.use_1p)
    assert_close(y, want)
    coarsest = max((t.dtype for t in [y, *leaves]), key=lambda dtype: torch.finfo(dtype).eps)
    for got, wanted, leaf in zip(
        torch.autograd.grad(y, leaves, grad), torch.autograd.grad(want, exact, grad.double()), leaves
    ):
        assert got.dtype == leaf.dtype
        assert_close(got, wanted, roundings, coarsest if norm.memory_efficient else None)


@both_norms
@given(
    rows=st.integers(4, 70),  # in one short row, all of dx can cancel to nearly 0
    width=st.sampled_from([3, 17, 50, 64, 73, 100, 130, 384, 640, 768, 1001]),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    layout=st.sampled_from(["plain", "offset", "gaps", "transposed"]),
    options=st.fixed_dictionaries({"elementwise_affine": st.booleans(), "use_1p": st.booleans()}),
)
def test_any_shape_layout_and_dtypes(kind, device, rows, width, dtypes, layout, options):
    torch.manual_seed(rows)
    storage = (torch.randn(2 * rows * width + 1, device=device) + 0.7).to(dtypes[0])
    x = {
        "plain": storage[: rows * width].view(rows, width),
        "offset": storage[1 : rows * width + 1].view(rows, width),
        "gaps": storage[1::2].view(rows, width),
        "transposed": storage[: rows * width].view(width, rows).t(),
    }[layout]
    check(make(kind, width, device, dtypes[1], **options), x)


@both_norms
@pytest.mark.parametrize("width", [4097, 5120, 12288, 16384, 20001, 33001, 46336, 64000])
def test_wide_rows(kind, width, device):
    check(make(kind, width, device), torch.randn(3, width, device=device) + 0.7)


@both_norms
@pytest.mark.parametrize("width", [20001, 36865, 40000])
def test_wide_rows_too_few_to_fill_the_device_are_shared_out(kind, width, kernel_device, launches):
    x = torch.randn(1, width, device=kernel_device) + torch.linspace(0, 9, width, device=kernel_device)
    check(make(kind, width, kernel_device), x)
    assert launches.count("_row_norm_forward_wide") == (2 if width > 32768 else 0)


@both_norms
@pytest.mark.parametrize(("rows", "width"), [*itertools.product([5, 131, 132], [32769, 36865, 65536]), (5, 600001)])
def test_wide_rows_on_either_side_of_sharing(kind, rows, width, gpu):
    check(make(kind, width, gpu, torch.bfloat16), torch.randn(rows, width, device=gpu).add(3).bfloat16())


@both_norms
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
@pytest.mark.parametrize("shape", [(37,), (3, 7), (3, 43), (33001,)])
def test_memory_efficient(kind, dtype, shape, device):
    norm = make(kind, shape, device, dtype, memory_efficient=True)
    # x̂ comes back from a rounded output, less a bias of up to 0.5, over a gain as small as 0.5.
    check(norm, torch.randn(4, *shape, device=device, dtype=dtype), roundings=4)


@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm, FastLayerNorm])
def test_memory_efficient_keeps_the_output_and_not_the_input(kind, device):
    x = torch.randn(8, 64, device=device, requires_grad=True)
    y, saved = saved_tensors(lambda: make(kind, 64, device, memory_efficient=True)(x))
    assert [t.data_ptr() for t in saved if t.numel() >= x.numel()] == [y.data_ptr()]


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("eps", [1e-5, 1e-12, 0.0])
def test_a_zero_weight_leaves_gradients_finite(memory_efficient, eps, device):
    norm = make(FusedLayerNorm, 16, device, eps=eps, memory_efficient=memory_efficient)
    norm.weight.data[3] = 0
    x = torch.randn(5, 16, device=device, dtype=torch.float16, requires_grad=True)
    grads = torch.autograd.grad(norm(x).square().sum(), [x, *norm.parameters()])
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize(("rows", "width"), [(9, 73), (9, 521), (9, 2050), (9, 4103), (9, 13001), (1, 36867)])
def test_odd_rows_touch_nothing_outside_their_tensors(rows, width, kernel_device):
    x = torch.randn(rows, width, dtype=torch.float16)
    with accesses_stay_inside(kernel_device):
        check(make(FusedLayerNorm, width, kernel_device, torch.float16), x)


def test_leading_dimensions(device):
    norm = make(FusedLayerNorm, 768, device)
    check(norm, torch.randn(32 if device.type == "cuda" else 2, 101, 768, device=device))
    check(norm, torch.randn(768, device=device))


@both_norms
def test_sums_over_many_rows_stay_in_float32(kind, device):
    x = torch.randn(65537, 4, device=device, dtype=torch.bfloat16)
    check(make(kind, 4, device, torch.bfloat16), x, torch.rand_like(x))


@pytest.mark.parametrize("width", [200, 40000])
def test_a_large_mean_costs_no_more_digits_than_in_pytorch(width, kernel_device):
    x = torch.randn(3, width, device=kernel_device) + 1e5
    x[0] = 1000.1
    want = formula(x.double(), centred=True)
    ours, theirs = FusedLayerNorm(width).to(kernel_device)(x), torch.nn.functional.layer_norm(x, (width,))
    assert (ours - want).abs().max() <= (theirs - want).abs().max()
    assert ours[0].count_nonzero() == 0


@both_norms
def test_sliced_and_expanded_gradients(kind, device):
    norm = make(kind, 24, device)
    check(norm, torch.randn(5, 24, device=device), torch.randn(5, 48, device=device)[:, ::2])
    check(norm, torch.randn(5, 24, device=device), torch.ones((), device=device).expand(5, 24))


@both_norms
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_backward_writes_to_nothing_and_repeats(kind, memory_efficient, device):
    norm = make(kind, 24, device, memory_efficient=memory_efficient)
    x, grad = torch.randn(300, 24, device=device, requires_grad=True), torch.randn(300, 24, device=device)
    y = norm(x)
    before = [t.detach().clone() for t in (x, y, grad, norm.weight)]
    first, second = (torch.autograd.grad(y, [x, norm.weight], grad, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, before, (x, y, grad, norm.weight)))


@both_norms
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_second_derivative(kind, memory_efficient, device):
    norm = make(kind, 12, device, memory_efficient=memory_efficient)
    x, slope = torch.randn(2, 4, 12, device=device)

    def penalty_gradients(function, x, *parameters):
        (dx,) = torch.autograd.grad((function(x) * slope).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *parameters])

    exact = [t.detach().double().requires_grad_() for t in (x, *norm.parameters())]
    want = penalty_gradients(lambda x: formula(x, *exact[1:], centred=kind is FusedLayerNorm), *exact)
    for got, wanted in zip(penalty_gradients(norm, x.requires_grad_(), *norm.parameters()), want):
        assert_close(got, wanted)


@both_norms
@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8)])
def test_no_rows_give_zero_gradients(kind, shape, device):
    norm = make(kind, 8, device, memory_efficient=True)
    norm(torch.empty(shape, device=device, requires_grad=True)).sum().backward()
    assert torch.equal(norm.weight.grad, torch.zeros_like(norm.weight))


def test_frozen_parameters_or_input(device):
    norm, x = make(FusedLayerNorm, 24, device), torch.randn(5, 24, device=device)
    frozen = copy.deepcopy(norm).requires_grad_(False)
    norm(x).square().sum().backward()
    assert norm.weight.grad is not None
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(module(x).square().sum(), x)[0] for module in (frozen, norm)))


@pytest.mark.parametrize(
    ("kind", "input", "weight", "output"),
    [
        (FusedLayerNorm, torch.float16, torch.float32, torch.float16),
        (FusedLayerNorm, torch.float32, torch.float16, torch.float32),
        (FusedRMSNorm, torch.bfloat16, torch.float32, torch.bfloat16),
        (FusedRMSNorm, torch.float32, torch.float16, torch.float16),
        (FusedRMSNorm, torch.float64, torch.float16, torch.float64),
        (MixedFusedLayerNorm, torch.float16, torch.float32, torch.float32),
        (MixedFusedRMSNorm, torch.float32, torch.bfloat16, torch.bfloat16),
        (FastLayerNorm, torch.float32, torch.float16, torch.float16),
    ],
)
def test_output_dtype(kind, input, weight, output, device):
    norm, x = make(kind, 16, device, weight), torch.randn(3, 16, device=device, dtype=input)
    assert norm(x).dtype == output
    check(norm, x)


@both_norms
@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("scale", [1.0, 1e5])  # the second is beyond float16
def test_autocast_rounds_the_output_only(kind, scale, memory_efficient, device):
    norm = make(kind, 48, device, memory_efficient=memory_efficient)
    x = (scale * torch.randn(9, 48, device=device)).requires_grad_()
    with torch.autocast(device.type, torch.float16):
        y = norm(x)
        assert torch.is_autocast_enabled(device.type)
    exact = [t.detach().double().requires_grad_() for t in (x, *norm.parameters())]
    want, grad = formula(*exact, centred=kind is FusedLayerNorm), torch.randn_like(y)
    assert y.dtype == torch.float16
    assert_close(y, want)
    for got, wanted in zip(
        torch.autograd.grad(y, [x, *norm.parameters()], grad), torch.autograd.grad(want, exact, grad.double())
    ):
        assert got.dtype == torch.float32
        assert_close(got, wanted, dtype=torch.float16 if memory_efficient else None)


@pytest.mark.parametrize("kind", [FusedLayerNorm, MixedFusedRMSNorm, FastLayerNorm])
def test_use_1p_starts_at_zero_and_adds_one_in_float32(kind, device):
    norm = kind(16, use_1p=True).to(device, torch.bfloat16)
    assert norm.weight.count_nonzero() == 0
    norm.weight.data.fill_(1e-3)
    check(norm, torch.randn(3, 16, device=device))


def test_functions(device):
    x, weight, bias = torch.randn(2, 5, 3, 64, device=device).transpose(1, 2), *torch.randn(2, 64, device=device)
    exact = x.double(), weight.double(), bias.double()
    assert_close(fused_layer_norm_affine(x, None, None, (64,), 1e-5), formula(exact[0], centred=True))
    assert_close(LayerNormSmallShapeOptImpl.apply(x, (64,), weight, bias), formula(*exact, centred=True))
    assert_close(manual_rms_norm(x, (64,), weight, 1e-5), formula(*exact[:2], centred=False))
    assert manual_rms_norm(x, (64,), weight.half(), 1e-5).dtype == torch.float16
    bias.requires_grad_()
    fused_layer_norm_affine(x, None, bias, (64,)).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 30))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 5), None, None, (4,)), r"input has shape \(2, 5\)"),
        ((torch.ones(4), None, None, (2, 4)), r"input has shape \(4,\)"),
        ((torch.ones(2, 4), None, None, ()), "normalized_shape is empty"),
        ((torch.ones(2, 4), torch.ones(3), None, (4,)), r"weight has shape \(3,\)"),
        ((torch.ones(2, 4), None, torch.ones(1, 4), (4,)), r"bias has shape \(1, 4\)"),
        ((torch.ones(2, 4, dtype=torch.int64), None, None, (4,)), "floating-point"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        fused_layer_norm_affine(*arguments)


def test_the_extension_checks_its_statistics(device):
    import fused_layer_norm_cuda

    x = torch.randn(4, 8, device=device)
    _, mean, invvar = fused_layer_norm_cuda.forward(x, (8,), 1e-5)
    with pytest.raises(RuntimeError, match="invvar has 3 elements"):
        fused_layer_norm_cuda.backward(x, mean, invvar[:3], x, (8,), 1e-5)
    with pytest.raises(RuntimeError, match="mean is None"):
        fused_layer_norm_cuda.backward(x, None, invvar, x, (8,), 1e-5)


def test_launch_counts(kernel_device, launches):
    norm, x = make(FusedLayerNorm, 64, kernel_device), torch.randn(8, 64, device=kernel_device)
    norm(x)
    launches.clear()  # the probe
    norm(x).sum().backward()
    assert launches == ["_row_norm_forward", "_row_norm_backward", "_column_sums"]


@both_norms
@pytest.mark.parametrize("width", [64, 129, 768, 1001, 4096, 4097, 8192, 12288, 16384, 20001, 32768, 50257, 65536])
def test_many_rows_on_the_gpu(kind, width, gpu):
    x = torch.randn(2**24 // width + 1, width, device=gpu, dtype=torch.bfloat16)
    check(make(kind, width, gpu, torch.bfloat16), x)


def test_cuda_graph_and_side_stream(gpu):
    norm, x = make(FusedLayerNorm, 512, gpu), torch.randn(300, 512, device=gpu, requires_grad=True)
    grad, graph, stream = torch.randn_like(x), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), no_host_sync():
        torch.autograd.grad(norm(x), [x, norm.weight], grad)
    with torch.cuda.graph(graph, stream=stream):
        replayed = torch.autograd.grad(norm(x), [x, norm.weight], grad)
    x.data.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, torch.autograd.grad(norm(x), [x, norm.weight], grad)))


def test_on_a_gpu_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(make(FusedLayerNorm, 64, "cuda:1"), torch.randn(9, 64, device="cuda:1"))


@pytest.mark.huge
@pytest.mark.parametrize("width", [1024, 65536])
def test_over_two_billion_elements(width, gpu):
    norm = make(FusedLayerNorm, width, gpu, torch.bfloat16)
    x = torch.randn(2**31 // width + 5, width, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.zeros_like(x)
    grad[-8:].normal_()
    y = norm(x)
    dx, dweight = torch.autograd.grad(y, [x, norm.weight], grad)
    exact = [t.detach().double().requires_grad_() for t in (x[-8:], *norm.parameters())]
    want = formula(*exact, centred=True)
    assert_close(y[-8:], want)
    for got, wanted in zip((dx[-8:], dweight), torch.autograd.grad(want, exact[:2], grad[-8:].double())):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("rows", "width", "is_small"),
    [
        (512, 768, True),
        (4096, 1280, True),
        (16, 8192, True),
        (16384, 1024, False),
        (8, 65536, False),
        (100000, 24, False),
        (6000, 1001, False),
    ],
)
def test_small_means_quick_in_pytorch_and_not_only_few_elements(rows, width, is_small):
    assert (operation.pytorch_cost(rows * width, width) < operation.SMALL_FOR_OPERATOR) == is_small


@pytest.mark.parametrize(
    ("kind", "width", "dtype", "options"),
    [
        (FusedRMSNorm, 32768, torch.bfloat16, {}),
        (FusedRMSNorm, 16392, torch.float16, {"use_1p": True}),
        (FusedRMSNorm, 40008, torch.float16, {}),
        (FusedLayerNorm, 12296, torch.float16, {}),
        (FusedLayerNorm, 20008, torch.bfloat16, {"bias": False}),
        (FusedLayerNorm, 20008, torch.bfloat16, {"elementwise_affine": False}),
    ],
)
def test_wide_rows_that_backward_reads_again_from_the_cache(kind, width, dtype, options, kernel_device, launches):
    x = torch.randn(8 * multiprocessors(kernel_device) + 1, width, device=kernel_device, dtype=dtype) + 0.7
    check(make(kind, width, kernel_device, dtype, **options), x)
    assert "_row_norm_backward_wide" in launches
