import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_dense_cuda
from apex.fused_dense import DenseNoBiasFunc, FusedDense, FusedDenseFunc, FusedDenseGeluDense, FusedDenseGeluDenseFunc
from support import FLOATS, assert_close
from support.layers import DTYPES, assert_matches, laid_out, layouts, with_parameters


def gelu(z):
    return 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))


def dense(x, weight, bias=0.0):
    return x @ weight.T + bias


def block(x, *parameters):
    half = len(parameters) // 2
    return dense(gelu(dense(x, *parameters[:half])), *parameters[half:])


@settings(max_examples=12)
@given(
    leading=st.lists(st.sampled_from([0, 1, 7, 12]), max_size=2),
    sizes=st.tuples(*[st.sampled_from([9, 16, 136])] * 3),
    bias=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
)
def test_any_shape_and_layout(device, leading, sizes, bias, dtype, layout):
    torch.manual_seed(0)
    x = torch.randn(*leading, sizes[0]).to(device, dtype)
    for module, formula, roundings in (
        (FusedDense(*sizes[:2], bias), dense, 2),
        (FusedDenseGeluDense(*sizes, bias), block, 5),
    ):
        function, parameters = with_parameters(module.to(device, dtype))
        assert assert_matches(function, formula, [x, *parameters], roundings, layout).dtype == dtype


def test_gelu_and_its_slope_over_the_whole_range(device):
    z = torch.cat([torch.linspace(-8, 8, 200), torch.tensor([-1e15, -1e4, -50, 50, 1e4, 1e15])]).to(device)
    one = torch.ones(1, 1, device=device)
    x, exact = z[:, None].requires_grad_(), z[:, None].double().requires_grad_()
    FusedDenseGeluDenseFunc.apply(x, one, None, one, None).sum().backward()
    gelu(exact).sum().backward()
    assert_close(x.grad, exact.grad)


@pytest.mark.parametrize("dtype", FLOATS)
def test_inference(device, dtype):
    module, x = FusedDenseGeluDense(16, 64, 24).to(device, dtype), torch.randn(3, 8, 16).to(device, dtype)
    with torch.inference_mode():
        assert_close(module(x), block(x.double(), *[p.double() for p in module.parameters()]), 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_follows_autocast_with_input_that_is_cast_already(device, dtype):
    for module, formula in (FusedDense(16, 8), dense), (FusedDenseGeluDense(16, 32, 8), block):
        function, parameters = with_parameters(module.to(device))
        tensors = [torch.randn(2, 5, 16).to(device, dtype), *parameters]
        assert assert_matches(torch.autocast(device.type, dtype)(function), formula, tensors, 6).dtype == dtype


def test_the_output_can_be_changed_in_place(device):
    function, parameters = with_parameters(FusedDenseGeluDense(4, 8, 4).to(device))
    tensors = [torch.randn(2, 3, 4, device=device), *parameters]
    assert_matches(lambda *t: function(*t).mul_(2), lambda *t: 2 * block(*t), tensors)


@pytest.mark.parametrize("how", ["apply", "subclass", "compile"])
@pytest.mark.parametrize(
    ("function", "formula", "shapes"),
    [
        (FusedDenseFunc, dense, [(6, 4), (6,)]),
        (DenseNoBiasFunc, dense, [(6, 4)]),
        (FusedDenseGeluDenseFunc, block, [(6, 4), (6,), (5, 6), (5,)]),
    ],
)
def test_functions(function, formula, shapes, how):
    if how == "subclass":
        function = type("Subclass", (function,), {})
    torch.compiler.reset()
    compiled = torch.compile(lambda *t: function.apply(*t), fullgraph=True, backend="aot_eager")
    tensors = [torch.randn(shape) for shape in [(2, 3, 4), *shapes]]
    assert_matches(compiled if how == "compile" else function.apply, formula, tensors)


def test_parameters_start_like_those_of_linear():
    torch.manual_seed(1)
    ours = [*FusedDense(3, 4).parameters(), *FusedDenseGeluDense(3, 5, 2).parameters()]
    torch.manual_seed(1)
    theirs = [p for sizes in [(3, 4), (3, 5), (5, 2)] for p in torch.nn.Linear(*sizes).parameters()]
    for got, want in zip(ours, theirs, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_extension(device, dtype, layout):
    shapes = [(10, 16), (24, 16), (24,), (8, 24), (8,), (10, 8), (10, 24)]
    tensors = [laid_out((torch.randn(shape) / 3).to(device, dtype), layout).requires_grad_() for shape in shapes]
    x, w1, b1, w2, b2, dy, dz = tensors
    exact = [t.detach().double().requires_grad_() for t in tensors]
    with torch.autocast(device.type, torch.bfloat16):  # which the extension ignores
        hidden, y, before = fused_dense_cuda.linear_gelu_linear_forward(x, w1, b1, w2, b2)
        got = [before, hidden, y, fused_dense_cuda.linear_bias_forward(x, w1, b1)]
        got += fused_dense_cuda.linear_gelu_linear_backward(x, laid_out(before, layout), hidden, w1, w2, dy)
        got += fused_dense_cuda.linear_bias_backward(x, w1, dz)
    z, out = dense(*exact[:3]), block(*exact[:5])
    wanted = [z, gelu(z), out, z, *torch.autograd.grad(out, exact[:5], exact[5])]
    wanted += torch.autograd.grad(z, exact[:3], exact[6])
    for result, want in zip(got, wanted, strict=True):
        assert result.dtype == dtype and not result.requires_grad
        assert_close(result, want, 5)


def test_bad_input():
    x, weight = torch.ones(3, 4), torch.ones(2, 4)
    with pytest.raises(RuntimeError, match=r"weight has shape \(2, 5\), but its input has 4 features"):
        FusedDense(5, 2)(x)
    with pytest.raises(RuntimeError, match=r"gradient has shape \(4, 2\)"):
        fused_dense_cuda.linear_bias_backward(x, weight, torch.ones(4, 2))
    with pytest.raises(RuntimeError, match="gradient has dtype"):
        fused_dense_cuda.linear_bias_backward(x, weight, torch.ones(3, 2).half())
    with pytest.raises(RuntimeError, match=r"activation's input has shape \(1, 2\)"):
        fused_dense_cuda.linear_gelu_linear_backward(x, torch.ones(1, 2), torch.ones(3, 2), weight, weight.T, x)
