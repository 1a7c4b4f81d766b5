"""The residual sum, with its bias and dropout, and the norm after it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from apex._ops.row_norm.dropout import seeded_dropout
from apex.nn import AddLayerNorm, AddRMSNorm
from apex.nn.functional import add_layer_norm, add_rms_norm
from support import FLOATS, assert_close, no_host_sync, saved_tensors
from support.accesses import accesses_stay_inside
from support.norms import LAYOUTS, assert_same_gradients, coarsest, doubles, leaf, norm_formula

F32, F16, BF16 = FLOATS


def problem(device, *shape, dtype=F32, without=()):
    shapes = {"x": shape, "residual": shape, "weight": shape[-1:], "bias": shape[-1:], "input_bias": shape[-1:]}
    return [None if name in without else leaf(device, *sizes, dtype=dtype) for name, sizes in shapes.items()]


def call(x, residual, weight, bias, input_bias, centred=True, **options):
    function, parameters = (add_layer_norm, (weight, bias)) if centred else (add_rms_norm, (weight,))
    return function(x, residual, x.shape[-1], *parameters, 1e-5, input_bias=input_bias, **options)


def formula(x, residual, weight, bias, input_bias, factors=1, rounded=None, **options):
    """The norm is taken of the total once `rounded`."""
    total = (x if input_bias is None else x + input_bias) * factors + (0 if residual is None else residual)
    stored = total if rounded is None else total + (rounded - total).detach()
    return norm_formula(stored, weight, bias, **options), total


def next_factors(leaves, dropout, centred=True, layout="dense"):
    """What the next call will multiply by. It depends on the path, and PyTorch's on a GPU also on the layout."""
    x, *others = leaves
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        zeros = [None if tensor is None else torch.zeros_like(tensor) for tensor in others]
        is_kept = call(LAYOUTS[layout](torch.ones_like(x)), *zeros, centred, dropout=dropout)[1] != 0
    return is_kept.double() / (1 - dropout)


def check(leaves, used=(0, 1), layout="dense", dropout=0.0, centred=True, zero_centered=False):
    options, references = {"centred": centred, "zero_centered": zero_centered}, doubles(*leaves)
    laid = [None if tensor is None else LAYOUTS[layout](tensor) for tensor in leaves[:2]] + leaves[2:]
    factors = next_factors(laid, dropout, centred, layout) if dropout else 1
    got = call(*laid, dropout=dropout, output_dtype="input", **options)
    want = formula(*references, factors, got[1], **options)
    assert (got[0].dtype, got[1].dtype) == (laid[0].dtype, sum(t for t in laid[:2] if t is not None).dtype)
    for ours, theirs in zip(got, want):
        assert_close(ours, theirs)
    # The twin rounds the norm's gradient, then its sum with the total's, and then what dropout makes of that.
    assert_same_gradients([got[i] for i in used], leaves, [want[i] for i in used], references, 3, coarsest(*leaves))


@pytest.mark.parametrize("dtype", FLOATS)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.sampled_from([7, 20, 128, 768, 1001, 2048])),
    st.sets(st.sampled_from(["residual", "weight", "bias", "input_bias"])),
    st.fixed_dictionaries(
        {
            "used": st.sampled_from([(0, 1), (0,), (1,)]),
            "layout": st.sampled_from(list(LAYOUTS)),
            "dropout": st.sampled_from([0.0, 0.3]),
            "centred": st.booleans(),
            "zero_centered": st.booleans(),
        }
    ),
)
def test_any_terms_shape_and_layout(dtype, device, shape, without, options):
    without = without if options["centred"] else {*without, "bias"}
    check(problem(device, *shape, dtype=dtype, without=without), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout_straight_on_each_layout(layout, device):
    check(problem(device, 2, 3, 20, without=["input_bias"]), layout=layout, dropout=0.3)


@pytest.mark.parametrize(("residual", "input_bias", "dropout"), list(itertools.product([0, 1], [0, 1], [0.0, 0.5])))
def test_each_sum(residual, input_bias, dropout, device):
    without = ["residual"] * (not residual) + ["input_bias"] * (not input_bias)
    for used in (0, 1), (0,), (1,):
        check(problem(device, 2, 3, 16, without=without), used, dropout=dropout)


@pytest.mark.parametrize("dtypes", [(BF16, F32, F32), (F32, F16, F16), (F16, BF16, F32), (BF16, BF16, F32)])
@pytest.mark.parametrize("autocast", [False, True])
def test_mixed_dtypes(dtypes, autocast, device):
    leaves = [problem(device, 2, 3, 40, dtype=dtypes[min(i, 2)])[i] for i in range(5)]
    with torch.autocast(device.type, BF16, autocast):
        check(leaves)


def test_a_float32_stream_beyond_float16s_range(device):
    x, residual = leaf(device, 4, 32, dtype=F16), leaf(device, 4, 32) * 1e6
    with torch.autocast(device.type, F16):
        y, total = add_rms_norm(x, residual, 32, output_dtype=F16)
    assert (y.dtype, total.dtype) == (F16, F32)
    assert_close(y, norm_formula(x.double() + residual.double()))


@pytest.mark.parametrize(("width", "without"), [(8192, ()), (8200, ()), (16384, ("bias", "input_bias"))])
def test_on_either_side_of_what_registers_hold(width, without, device):
    check(problem(device, 1, 3, width, without=without), dropout=0.25)


def test_very_many_short_rows(device):
    check(problem(device, 1, 1500, 8, dtype=BF16), dropout=0.25)


def test_several_normalised_dimensions(device):
    leaves = [leaf(device, *[5] * (i < 2), 3, 8) for i in range(5)]
    got, references = add_layer_norm(*leaves[:2], (3, 8), *leaves[2:4], input_bias=leaves[4]), doubles(*leaves)
    want = [t.view(5, 3, 8) for t in formula(*[t.flatten(-2) for t in references], centred=True)]
    assert_close(got[0], want[0])
    assert_same_gradients(got, leaves, want, references)


def test_a_constant_row_gives_the_bias_whichever_term_is_large(kernel_device):
    zeros = torch.zeros(2, 24, device=kernel_device)
    for x, residual, input_bias in itertools.permutations([zeros + 12345.678, zeros, zeros]):
        assert not add_layer_norm(x, residual, 24, input_bias=input_bias[0])[0].any()


@pytest.mark.parametrize("frozen", range(5))
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_frozen_tensor(frozen, dropout, device):
    leaves = problem(device, 2, 3, 16)
    leaves[frozen].requires_grad_(False)
    check(leaves, dropout=dropout)


@pytest.mark.parametrize("without", [(), ("residual", "input_bias")])
def test_no_rows(without, device):
    leaves = problem(device, 2, 0, 8, without=without)
    sum(call(*leaves, dropout=0.0 if without else 0.5)).sum().backward()
    assert leaves[0].grad.shape == (2, 0, 8)
    assert all(p.grad.tolist() == [0] * 8 for p in leaves[2:] if p is not None)


@pytest.mark.parametrize("without", [(), ("residual", "input_bias")])
def test_nothing_is_overwritten_and_backward_repeats(without, device):
    """One gradient serves both outputs, as after a residual sum."""
    leaves, grad = problem(device, 5, 24, without=without), torch.randn(5, 24, device=device)
    present = [tensor for tensor in leaves if tensor is not None]
    before, outputs = [tensor.clone() for tensor in (grad, *present)], call(*leaves, dropout=0.0 if without else 0.5)
    first, second = [torch.autograd.grad(outputs, present, (grad, grad), retain_graph=True) for _ in range(2)]
    assert all(map(torch.equal, (grad, *present, *first), (*before, *second)))


def test_equal_gradients_accumulate_apart(device):
    x, residual, grad = leaf(device, 3, 8), leaf(device, 3, 8), torch.randn(3, 8, device=device)
    add_rms_norm(x, residual, 8)[0].backward(grad)
    once = x.grad.clone()
    add_rms_norm(x, residual.detach(), 8)[0].backward(grad)
    assert_close(x.grad, 2 * once)
    assert_close(residual.grad, once)


def test_expanded_and_sliced_gradients(device):
    leaves, grads = problem(device, 5, 24), (leaf(device, 24).expand(5, 24), leaf(device, 5, 48)[:, ::2])
    want = formula(*(references := doubles(*leaves)), centred=True)
    wanted = torch.autograd.grad(want, references, [grad.double() for grad in grads])
    for ours, theirs in zip(torch.autograd.grad(call(*leaves), leaves, grads), wanted):
        assert_close(ours, theirs)


@pytest.mark.parametrize("without", [(), ("residual",), ("residual", "input_bias")])
def test_second_derivative(without, device):
    def curvature(outputs, leaves):
        leaves = [tensor for tensor in leaves if tensor is not None]
        slopes = torch.autograd.grad((outputs[0] * outputs[1]).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    leaves, dropout = problem(device, 3, 16, without=without), 0.0 if len(without) == 2 else 0.25
    factors, references = next_factors(leaves, dropout), doubles(*leaves)
    found = curvature(call(*leaves, dropout=dropout), leaves)
    for got, want in zip(found, curvature(formula(*references, factors, centred=True), references)):
        assert_close(got, want, 4)  # each of four passes rounds


def sums_and_zeros_in(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()} & {"aten::add", "aten::add_", "aten::zeros", "aten::zeros_like"}


def test_without_a_residual_the_total_is_the_input(device):
    x = leaf(device, 3, 16)
    assert AddRMSNorm(16, dropout=0.5).to(device).eval()(x)[1].data_ptr() == x.data_ptr()
    with torch.no_grad():
        assert add_layer_norm(x, None, 16)[1] is x


@pytest.mark.parametrize("used", [1, 2])
def test_backward_adds_the_streams_gradient_itself_and_makes_up_none(used, kernel_device, launches):
    x, grad = leaf(kernel_device, 3, 16), torch.randn(3, 16, device=kernel_device)
    outputs = add_rms_norm(x, None, 16)[:used]
    launches.clear()
    assert sums_and_zeros_in(lambda: torch.autograd.grad(outputs, x, [grad] * used)) == set()
    assert launches == ["_add_row_norm_backward"]


@pytest.mark.parametrize("without", [(), ("residual",), ("residual", "input_bias")])
def test_compiled(without, device):
    torch.compiler.reset()
    leaves = problem(device, 5, 24, without=without)
    got = torch.compile(call, fullgraph=True, backend="aot_eager")(*leaves)
    want = formula(*(references := doubles(*leaves)), centred=True)
    assert_close(got[0], want[0])
    assert_same_gradients(got, leaves, want, references)


def test_it_keeps_the_total_and_no_mask_and_launches_three_kernels(kernel_device, launches):
    leaves = problem(kernel_device, 6, 32)
    (y, total), saved = saved_tensors(lambda: call(*leaves, dropout=0.1))
    (y + total).sum().backward()
    assert saved[0].data_ptr() == total.data_ptr()
    assert [t.numel() for t in saved[1:]] == [32, 32, 32, 2, 6, 6]
    assert launches[-3:] == ["_add_row_norm_forward", "_add_row_norm_backward", "_column_sums"]
    assert sum("row_norm" in name for name in launches) == 2


@pytest.mark.parametrize("width", [5, 20, 1001])
def test_it_touches_nothing_outside_its_tensors(width, kernel_device):
    leaves = problem(kernel_device, 3, width)
    with accesses_stay_inside(kernel_device) as loaded:
        sum(call(*leaves, dropout=0.1)).sum().backward()
    assert leaves[1][-1, -1].data_ptr() in loaded


@pytest.mark.parametrize("dtype", FLOATS)
def test_on_the_cpu_dropout_is_pytorchs(dtype):
    leaves = problem("cpu", 9, 40, dtype=dtype)
    torch.manual_seed(1)
    total, after = call(*leaves, dropout=0.3)[1], torch.rand(())
    torch.manual_seed(1)
    is_kept = F.dropout(torch.ones_like(leaves[0]), 0.3) != 0
    assert torch.rand(()) == after
    assert_close(total, formula(*doubles(*leaves), is_kept.double() / 0.7)[1])


def test_dropout_of_everything_and_in_evaluation(device):
    norm, x, residual = AddLayerNorm(16, dropout=1.0).to(device), leaf(device, 3, 16), leaf(device, 3, 16)
    y, total = norm(x, residual)
    assert torch.equal(total, residual)
    assert not torch.autograd.grad(y, x, torch.randn_like(y))[0].any()
    assert torch.equal(norm.eval()(x, residual)[1], x + residual)


def test_each_call_drops_other_elements(device):
    norm, x = AddRMSNorm(64, dropout=0.5).to(device), torch.ones(4, 64, device=device)
    assert len({tuple(row) for _ in range(3) for row in norm(x)[1].tolist()}) == 12


@pytest.mark.parametrize("dropout", [0.1, 0.5])
@pytest.mark.parametrize("seed", [(0, 0), (2**32 - 1, 1), (123456789, 987654321)])
def test_the_masks_look_independent(dropout, seed):
    """Each statistic is a standard normal for a true coin. Of these 5000, one beyond 5.5 has a chance of 1 in 5000."""
    size = 1024
    is_kept = seeded_dropout(torch.ones(size, size), torch.tensor(seed), (size,), dropout) != 0
    z = (is_kept.float() - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5
    means = [z.sum(0) / size**0.5, z.sum(1) / size**0.5, z.sum() / size]
    lagged = torch.fft.irfft2(torch.fft.rfft2(z).abs().square())[:48, 1:64] / size
    assert max(statistic.abs().max() for statistic in (*means, lagged)) < 5.5
    for pairs in z @ z.T, z.T @ z:
        assert abs(pairs.fill_diagonal_(0).square().mean() / size - 1) < 0.02


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_mask(use_reentrant, device):
    def block(*leaves):
        y, total = call(*leaves, dropout=0.5)
        return sum(call(y, total, *leaves[2:], dropout=0.5)).sin()

    def gradients(function):
        torch.manual_seed(1)
        leaves = problem(device, 5, 24)
        function(*leaves).sum().backward()
        return [tensor.grad for tensor in leaves]

    found = gradients(lambda *leaves: checkpoint(block, *leaves, use_reentrant=use_reentrant))
    assert all(map(torch.equal, found, gradients(block)))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_dropout_has_one_mask_both_ways(is_checkpointed, kernel_device):
    def total(x):
        return add_rms_norm(x, None, 64, dropout=0.5)[1]

    torch.compiler.reset()
    function = (lambda x: checkpoint(total, x, use_reentrant=False)) if is_checkpointed else total
    compiled = torch.compile(
        function, fullgraph=True, backend="inductor" if kernel_device.type == "cuda" else "aot_eager"
    )
    x = torch.ones(4, 64, device=kernel_device, requires_grad=True)
    first, second = compiled(x), compiled(x)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"residual": torch.ones(8)}, RuntimeError, r"residual has shape \(8,\), but the input's is \(2, 8\)"),
        ({"residual": torch.ones(2, 8, dtype=torch.int64)}, RuntimeError, "residual has dtype torch.int64"),
        ({"residual": torch.ones(2, 8, device="meta")}, RuntimeError, "residual is on meta"),
        ({"residual": 8}, TypeError, "residual is a int"),
        ({"input_bias": torch.ones(2, 8)}, RuntimeError, r"input_bias has shape \(2, 8\), but normalized_shape"),
        ({"input_bias": torch.ones(8, device="meta")}, RuntimeError, "input_bias is on meta"),
        ({"weight": torch.ones(4)}, RuntimeError, r"weight has shape \(4,\)"),
        ({"normalized_shape": 4}, RuntimeError, r"input has shape \(2, 8\)"),
        *[({"dropout": dropout}, ValueError, f"dropout is {dropout}") for dropout in (-0.1, 1.5, float("nan"))],
    ],
)
def test_bad_input_draws_no_random_number(options, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        add_layer_norm(torch.ones(2, 8), **{"residual": None, "normalized_shape": 8, "dropout": 0.5} | options)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("rows", "width"), [(40001, 128), (6001, 768), (4099, 1024), (2049, 2048)])
def test_many_rows_without_a_sync(rows, width, gpu):
    leaves = problem(gpu, 1, rows, width)
    check(leaves, dropout=0.1)
    with no_host_sync():
        sum(call(*leaves, dropout=0.1)).sum().backward()


def test_each_replay_of_a_cuda_graph_drops_other_elements(gpu):
    def step():
        total = add_rms_norm(x, None, 256, dropout=0.5)[1]
        return total.detach(), torch.autograd.grad(total.sum(), x)[0]

    x, stream, graph = torch.ones(4, 256, device=gpu, requires_grad=True), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        total, grad = step()
    seen = set()
    for _ in range(3):
        graph.replay()
        assert torch.equal(total, grad)
        seen.add(tuple(total.flatten().tolist()))
    assert len(seen) == 3


def test_on_a_gpu_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(problem(torch.device("cuda", 1), 2, 3, 64), dropout=0.1)


@pytest.mark.huge
def test_over_two_billion_elements(gpu):
    x = torch.randn(2**21 + 3, 1024, device=gpu, dtype=BF16, requires_grad=True)
    (y, total), (end,) = add_rms_norm(x, x.detach(), 1024, eps=1e-5), doubles(2 * x[-3:])
    assert_close(y[-3:], want := norm_formula(end))
    grad = torch.randn_like(y)
    wanted = torch.autograd.grad(want + end, end, grad[-3:].double())[0]
    assert_close(torch.autograd.grad((y, total), x, (grad, grad))[0][-3:], wanted)
