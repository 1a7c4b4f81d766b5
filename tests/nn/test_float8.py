import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex._ops.float8 import casts, memory
from apex._ops.float8.products import Format
from apex.nn import Float8Linear
from apex.nn.functional import float8_linear
from apex.optimizers import FusedAdam
from support import assert_close, no_host_sync, saved_tensors
from support.float8 import E4M3, E5M2, assert_same_sums, distance, nearest

each_scaling = pytest.mark.parametrize("scaling", ["tensor", "row"])
FORMATS = [Format(E4M3, 1), Format(E5M2, 4), Format(torch.float8_e4m3fnuz, 1), Format(torch.float8_e5m2fnuz, 4)]


def problem(device, tokens=20, features=32, outputs=48, dtype=torch.float32):
    shapes = (tokens, features), (outputs, features), (outputs,), (tokens, outputs)
    *leaves, grad = [torch.randn(shape).to(device, dtype) for shape in shapes]
    return *[leaf.requires_grad_() for leaf in leaves], grad


def both_ways(x, weight, bias, grad, function=float8_linear, **options):
    y = function(x, weight, bias, **options)
    return y, *torch.autograd.grad(y, (x, weight, bias), grad)


def formula(x, weight, bias, grad, scaling="tensor"):
    x, weight, grad = [t.detach().double().cpu() for t in (x, weight, grad)]

    def product(left, right, dtype):
        by_row = scaling == "row"
        return nearest(left, E4M3 if by_row else dtype, by_row) @ nearest(right, E4M3, by_row).T

    y = product(x, weight, E4M3) + bias.detach().double().cpu()
    return y, product(grad, weight.T, E5M2), product(grad.T, x.T, E5M2), grad.sum(0)


@given(
    st.tuples(st.sampled_from([1, 5, 16, 70]), st.sampled_from([3, 16, 144]), st.sampled_from([7, 32, 80])),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.sampled_from(["tensor", "row"]),
    st.booleans(),
)
def test_against_the_formula(device, sizes, dtype, scaling, is_strided):
    torch.manual_seed(0)
    tensors = problem(device, *sizes, dtype)
    if is_strided:
        tensors = [t.T.contiguous().T if t.dim() == 2 else t.repeat(2)[1 : len(t) + 1] for t in tensors]
    for got, want in zip(both_ways(*tensors, scaling=scaling), formula(*tensors, scaling)):
        assert got.dtype == dtype
        assert_same_sums(got, want)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_round_every_bfloat16_as_pytorch_does(kernel_device, format, dtype):
    from apex._kernels.float8 import casts as kernels

    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    x = every.where(every.abs() <= torch.finfo(format.dtype).max, 0.0).view(512, 128)
    guess, wanted = (torch.zeros(1, dtype=torch.int32, device=kernel_device), 0), (True, True, False)
    plain, scale, turned, *_ = kernels.cast_by_tensor(
        [x.to(kernel_device, dtype)], 0, format, wanted, guess, memory.NO_CAST
    )
    assert scale.item() == 1 == casts.rounded(x, format, False).scale.item()
    assert torch.equal(plain.cpu().float(), x.to(format.dtype).float())
    assert torch.equal(turned.cpu().float(), plain.cpu().float().T)


@pytest.mark.parametrize("form", ["plain", "gate_first"])
@pytest.mark.parametrize("wanted", [(True, True, False), (True, True, True), (False, True, False)])
def test_the_pass_between_an_mlps_products_gives_its_twins_bytes(kernel_device, form, wanted):
    """With ReLU both compute the same float32 values, so every byte must agree, in each compiled form."""
    from apex._kernels.float8 import casts as kernels

    dh, first = (torch.randn(70, n).to(kernel_device, torch.bfloat16) for n in (80, 80 if form == "plain" else 160))
    found = []
    for side in kernels, casts:
        guess = torch.zeros(1, dtype=torch.int32, device=kernel_device), 0
        hidden, scale = side.cast_hidden(first, form, "relu", FORMATS[0], guess)
        turned, cast = side.cast_before_hidden(dh, first, form, "relu", E4M3, scale, FORMATS[1], wanted, guess)
        found.append([None if t is None else t.float() for t in (hidden, scale, turned, *cast)])
    for got, want in zip(*found, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            assert_close(got, want)


@each_scaling
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e12])
@pytest.mark.parametrize("which", [0, 1, 3])
def test_zeros_and_values_of_any_size(device, scaling, size, which):
    tensors = problem(device)
    tensors[which].data *= size
    tensors[2].data.zero_()
    exact = both_ways(*[t.double() for t in tensors], function=F.linear)
    for got, want in zip(both_ways(*tensors, scaling=scaling), exact):
        assert distance(got, want) < 0.08 if want.any() else not got.any()


def test_an_outlier_costs_the_other_rows_nothing_when_scaled_by_row(device):
    x, weight, bias, _ = problem(device)
    x.data[0, 0] = 1e8
    want = F.linear(x, weight, bias)
    assert distance(float8_linear(x, weight, bias), want) < 0.08
    assert distance(float8_linear(x, weight, bias, scaling="row")[1:], want[1:]) < 0.05


@each_scaling
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("which", "reached"), [(0, (0, 2)), (1, (0, 1)), (3, (1, 2))])
def test_what_is_not_finite_reaches_the_results(device, scaling, value, which, reached):
    tensors = problem(device)
    tensors[which].data[3, 5] = value
    results = both_ways(*tensors, scaling=scaling)
    assert [bool(results[index].isfinite().all()) for index in range(3)] == [index not in reached for index in range(3)]
    tensors[which].data[3, 5] = 0
    assert_same_sums(both_ways(*tensors, scaling=scaling)[1], formula(*tensors, scaling)[1])


def test_results_do_not_depend_on_earlier_calls(kernel_device):
    x, weight, bias, grad = problem(kernel_device, 150, 144)
    first = both_ways(x, weight, bias, grad)
    for factor in 1.0, 1e6, 0.0, 0.4:
        both_ways(x * factor, weight, bias, grad * factor)
        assert all(map(torch.equal, both_ways(x, weight, bias, grad), first))


CHANGES = {
    "in place": lambda layer: layer.weight.detach().neg_(),
    "one element through data": lambda layer: layer.weight.data[-1, -1:].add_(0.25),
    "only the scale": lambda layer: layer.weight.data.mul_(2),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(0)),
    "a load": lambda layer: layer.load_state_dict(nn.Linear(144, 80).state_dict()),
    "a step": lambda layer: torch.optim.SGD(layer.parameters(), 0.1).step(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_never_stale(device, change):
    layer, (x, *_, grad) = Float8Linear(144, 80, device=device), problem(device, 20, 144, 80)
    for _ in range(3):
        layer(x).backward(grad)
    CHANGES[change](layer)
    for got, want in zip(both_ways(x, layer.weight, layer.bias, grad), formula(x, layer.weight, layer.bias, grad)):
        assert_same_sums(got, want)


def test_micro_batches_share_one_cast_of_the_weight(kernel_device, monkeypatch):
    from apex._kernels.float8 import by_tensor

    layer, (x, *_, grad) = Float8Linear(32, 48, device=kernel_device), problem(kernel_device)
    shapes, empty_results = [], by_tensor.empty_results
    monkeypatch.setattr("apex._runtime.replay.PLAIN_CALLS", 100)
    monkeypatch.setattr(by_tensor, "empty_results", lambda *a: shapes.append(a[1]) or empty_results(*a))

    def new_casts_in_a_step(micro_batches):
        shapes.clear()
        for _ in range(micro_batches):
            layer(x).backward(grad)
        layer.zero_grad()
        return shapes.count((48, 32)), keeps_a_cast(layer)

    found = [new_casts_in_a_step(count) for count in (1, 4, 4, 1, 1, 1, 3)]
    assert found == [(2, False), (4, True), (0, True), (0, True), (0, True), (2, False), (4, True)]
    with torch.no_grad():
        layer(x)
    assert not keeps_a_cast(layer)


def keeps_a_cast(layer):
    return memory._kept[layer.weight].cast is not memory.NO_CAST


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("make", [torch.optim.SGD, FusedAdam])
def test_no_cast_is_kept_without_accumulation(kernel_device, set_to_none, make):
    layer, (x, *_, grad) = Float8Linear(32, 48, device=kernel_device), problem(kernel_device)
    optimizer = make(layer.parameters(), lr=0.1)
    for _ in range(4):
        y = layer(x)
        optimizer.zero_grad(set_to_none)
        y.backward(grad)
        optimizer.step()
    assert not keeps_a_cast(layer)


@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_backward_does_not_take_a_later_forwards_cast(device, scaling):
    layer, (x, *_, grad) = Float8Linear(32, 48, device=device), problem(device)
    for _ in range(3):
        layer(x).backward(grad)
    y = float8_linear(x, layer.weight, scaling=scaling)
    layer.weight.data.neg_()
    layer(x)
    layer.weight.data.neg_()
    assert_same_sums(torch.autograd.grad(y, x, grad)[0], formula(x, layer.weight, layer.bias, grad, scaling)[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_values(device, reentrant):
    model = nn.Sequential(Float8Linear(32, 48), nn.Tanh(), Float8Linear(48, 16, scaling="row")).to(device)
    other, x = copy.deepcopy(model), problem(device)[0]
    for factor in 1, 100, 1:
        model(x * factor).square().sum().backward()
        checkpoint(other, x * factor, use_reentrant=reentrant).square().sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), other.parameters()))


def test_backward_keeps_the_input_in_8_bits_and_not_at_all_for_a_frozen_weight(device):
    x, weight, bias, grad = problem(device, 64, dtype=torch.bfloat16)

    def bytes_kept():
        y, saved = saved_tensors(lambda: float8_linear(x, weight, bias))
        assert_same_sums(torch.autograd.grad(y, x, grad)[0], formula(x, weight, bias, grad)[1])
        return sum(t.nbytes for t in saved if t.data_ptr() not in (weight.data_ptr(), bias.data_ptr()))

    assert bytes_kept() == x.numel() + 4
    weight.requires_grad_(False)
    assert bytes_kept() == 0


@each_scaling
def test_it_stands_in_for_a_linear_layer(device, scaling):
    plain, layer = nn.Linear(32, 48, device=device), Float8Linear(32, 48, device=device, scaling=scaling)
    layer.load_state_dict(plain.state_dict())
    for shape in (32,), (2, 3, 32), (0, 32), (2, 0, 32):
        x = torch.randn(shape, device=device, requires_grad=True)
        with torch.autocast(device.type, torch.bfloat16):
            got, want = layer(x), plain(x)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert not x.numel() or distance(got, want) < 0.08
        got.mul_(2).sum().backward()
        assert x.grad.dtype == layer.weight.grad.dtype == torch.float32 and layer.weight.grad.isfinite().all()
    with torch.inference_mode():
        assert layer(torch.ones(3, 32, device=device)).shape == (3, 48)


@each_scaling
def test_compiled_and_transformed(device, scaling):
    torch.compiler.reset()
    tensors = problem(device, 21, 24, 40)
    compiled = torch.compile(
        float8_linear, backend="inductor" if device.type == "cuda" else "aot_eager", fullgraph=True
    )
    y, pull_back = torch.func.vjp(lambda *given: float8_linear(*given, scaling=scaling), *tensors[:3])
    for found in both_ways(*tensors, function=compiled, scaling=scaling), (y, *pull_back(tensors[3])):
        for got, want in zip(found, formula(*tensors, scaling)):
            assert_same_sums(got, want)


def test_bad_input(device):
    x, weight, bias, _ = problem(device)
    for arguments, message in [
        ((x[:, :16], weight), r"input needs \(outputs, 16\)"),
        ((x, weight, bias[:3]), "bias has shape"),
        ((x.half(), weight), "weight has dtype"),
        ((x.long(), weight), "floating-point"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            float8_linear(*arguments)
    with pytest.raises(ValueError, match="scaling is 'block'"):
        Float8Linear(16, 16, scaling="block")
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(float8_linear(x, weight).sum(), x, create_graph=True)


@each_scaling
@pytest.mark.parametrize("tokens", [1, 21])
def test_products_keep_to_the_gpus_rules(scaling, tokens, monkeypatch):
    """Meta tensors check sizes and layouts as a GPU does."""
    monkeypatch.setattr("apex._ops.float8.products.has_products", lambda device: True)
    tensors = problem("meta", tokens, 24, 40, torch.bfloat16)
    assert [t.shape for t in both_ways(*tensors, scaling=scaling)] == [tensors[i].shape for i in (3, 0, 1, 2)]


@each_scaling
def test_no_host_sync_and_cuda_graphs(gpu, scaling):
    tensors = problem(gpu, 300, 256, 512, torch.bfloat16)
    with torch.cuda.stream(torch.cuda.Stream()):
        both_ways(*tensors, scaling=scaling)
        with no_host_sync():
            both_ways(*tensors, scaling=scaling)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = both_ways(*tensors, scaling=scaling)
    for tensor in tensors:
        tensor.data.normal_(0, 30)
    graph.replay()
    for got, want in zip(found, formula(*tensors, scaling)):
        assert_same_sums(got, want)


def test_a_large_layer(gpu):
    tensors = problem(gpu, 4100, 2064, 1040, torch.bfloat16)
    for _ in range(2):
        for got, want in zip(both_ways(*tensors), formula(*tensors)):
            assert_same_sums(got, want)
