import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._ops.dense import padding
from apex.mlp import MLP, MlpFunction, mlp_function
from support import FLOATS, assert_close, no_host_sync, saved_tensors
from support.layers import DTYPES, assert_matches, layouts, replayed, small_integers, with_parameters

ACTIVATIONS = [lambda z: z, lambda z: torch.where(z > 0, z, 0), lambda z: 1 / (1 + (-z).exp())]


def formula(bias, activation):
    def run(x, *parameters):
        layers = len(parameters) // (1 + bias)
        for i in range(layers):
            x = ACTIVATIONS[activation](x @ parameters[i].T + (parameters[layers + i] if bias else 0))
        return x

    return run


def arguments(leading, sizes, bias, device, dtype=torch.float32, draw=small_integers):
    weights = [draw(rows, columns) for columns, rows in itertools.pairwise(sizes)]
    biases = [draw(rows) for rows in sizes[1:]] if bias else []
    return [tensor.to(device, dtype) for tensor in (draw(*leading, sizes[0]), *weights, *biases)]


def smooth(*shape):
    return torch.randn(shape) / shape[-1] ** 0.5


class ForeignFunction(torch.autograd.Function):
    """How callers add their own casts. It takes the tensors first, so `needs_input_grad` is not ours."""

    @staticmethod
    def forward(ctx, *tensors):
        return MlpFunction.forward(ctx, 1, 2, *tensors)

    @staticmethod
    def backward(ctx, grad):
        return MlpFunction.backward(ctx, grad)[2:]


@settings(max_examples=15)
@given(
    leading=st.lists(st.sampled_from([1, 3, 11]), max_size=2),
    sizes=st.lists(st.sampled_from([1, 5, 24, 130]), min_size=2, max_size=3),
    bias=st.integers(0, 1),
    activation=st.integers(0, 2),
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
)
def test_any_shape_and_layout(device, leading, sizes, bias, activation, dtype, layout):
    torch.manual_seed(0)
    tensors = arguments(leading, sizes, bias, device, dtype, small_integers if activation == 1 else smooth)
    # Each layer rounds its sum and its activation, on the way there and on the way back.
    y = assert_matches(lambda *t: mlp_function(bias, activation, *t), formula(bias, activation), tensors, 8, layout)
    assert y.dtype == dtype


@pytest.mark.parametrize("dtype", FLOATS)
def test_many_rows_and_widths_that_are_not_multiples_of_four(device, dtype):
    tensors = arguments([1100], [13, 70, 3], 1, device, dtype)
    assert_matches(lambda *t: MlpFunction.apply(1, 1, *t), formula(1, 1), tensors, 3)
    with torch.no_grad():
        assert_close(mlp_function(1, 1, *tensors), formula(1, 1)(*[t.double() for t in tensors]))


@pytest.mark.parametrize(("bias", "activation"), [(1, 1), (0, 0), (1, 2)])
def test_large_products_get_widths_that_are_multiples_of_eight(kernel_device, monkeypatch, bias, activation):
    monkeypatch.setattr(padding, "LEAST_WORK", 1)
    monkeypatch.setattr(padding, "LEAST_NEIGHBOUR", 1)
    draw = smooth if activation == 2 else small_integers
    tensors = arguments([2, 5], [13, 11, 3], bias, kernel_device, torch.float16, draw)
    y = assert_matches(lambda *t: mlp_function(bias, activation, *t), formula(bias, activation), tensors, 8)
    assert y.shape == (2, 5, 3) and y.is_contiguous()
    _, saved = saved_tensors(lambda: mlp_function(bias, activation, *[t.requires_grad_() for t in tensors]))
    assert {t.shape[1] for t in saved if t.dim() == 2} == (
        {16, 11, 8} if activation == 2 else {16, 8} if activation else {16}
    )


@pytest.mark.parametrize(("leading", "sizes"), [([0], [4, 3]), ([2, 0], [4, 3]), ([5], [0, 3]), ([5], [4, 0, 3])])
def test_empty(device, leading, sizes):
    tensors = arguments(leading, sizes, 1, device)
    assert_matches(lambda *t: mlp_function(1, 1, *t), formula(1, 1), tensors)
    assert_matches(ForeignFunction.apply, formula(1, 2), tensors)


@pytest.mark.parametrize("wanted", [[0], [1], [2], [3], [4], [2, 3]])
def test_any_subset_of_gradients(device, wanted):
    tensors = arguments([6], [4, 8, 8], 1, device)

    def only(function, fixed):
        return lambda *some: function(*[some[wanted.index(i)] if i in wanted else t for i, t in enumerate(fixed)])

    function = only(lambda *t: mlp_function(1, 1, *t), tensors)
    assert_matches(function, only(formula(1, 1), [t.double().cpu() for t in tensors]), [tensors[i] for i in wanted])


@pytest.mark.parametrize("function", [lambda *t: mlp_function(1, 2, *t), ForeignFunction.apply], ids=["own", "foreign"])
class TestOwnAndForeignContext:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_follows_autocast(self, device, function, dtype):
        tensors = arguments([2, 5], [4, 8, 8], 1, device, draw=smooth)
        assert assert_matches(torch.autocast(device.type, dtype)(function), formula(1, 2), tensors, 8).dtype == dtype

    def test_autocast_during_backward_alone_changes_nothing(self, device, function):
        tensors = arguments([2, 5], [4, 8, 8], 1, device, draw=smooth)
        leaves = [t.requires_grad_() for t in tensors]
        y = function(*leaves)
        wanted = torch.autograd.grad(y.sum(), leaves, retain_graph=True)
        if y.grad_fn.name().startswith(("Sigmoid", "Addmm")):
            pytest.skip("PyTorch's own backward follows autocast")
        with torch.autocast(device.type, torch.bfloat16):
            assert all(map(torch.equal, torch.autograd.grad(y.sum(), leaves), wanted))

    def test_second_derivative(self, device, function):
        def gradient_of(f):
            return lambda x, *p: torch.autograd.grad(f(x, *p).square().sum(), x, create_graph=True)[0]

        tensors = arguments([2, 3], [4, 8, 8], 1, device, draw=smooth)
        assert_matches(gradient_of(function), gradient_of(formula(1, 2)), tensors, 2)


@pytest.mark.parametrize("function", [lambda *t: mlp_function(1, 2, *t), lambda *t: MlpFunction.apply(1, 2, *t)])
def test_compiles_whole(function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, formula(1, 2), arguments([2, 3], [4, 8, 8], 1, "cpu", draw=smooth))


def test_a_second_backward_from_an_expanded_gradient_gives_the_same(device):
    leaves = [t.requires_grad_() for t in arguments([6], [4, 8, 8], 1, device)]
    exact = [t.detach().double().requires_grad_() for t in leaves]
    total, wanted = mlp_function(1, 1, *leaves).sum(), torch.autograd.grad(formula(1, 1)(*exact).sum(), exact)
    for passes in (1, 2):
        total.backward(retain_graph=True)
        for leaf, want in zip(leaves, wanted):
            assert_close(leaf.grad, passes * want)


def test_vmap_and_meta(device):
    x, *parameters = arguments([3, 2], [4, 8], 1, device)
    batched = torch.vmap(lambda rows: MlpFunction.apply(1, 1, rows, *parameters))
    assert_close(batched(x), formula(1, 1)(x, *parameters))
    assert MLP([4, 8]).to("meta")(x.to("meta")).shape == (3, 2, 8)


def test_backward_launches_one_kernel_a_layer_and_one_for_all_biases(kernel_device, launches):
    y = MLP([4, 8, 8, 8]).to(kernel_device)(torch.randn(5, 4, device=kernel_device))
    launches.clear()
    y.sum().backward()
    assert launches == ["_activation_backward"] * 3 + ["_column_sums"]


def test_replaced_parameters_are_used(device):
    module, x = MLP([4, 8, 3], activation="sigmoid").to(device), torch.randn(5, 4, device=device)
    function, parameters = with_parameters(module)
    others = [torch.randn_like(p) for p in parameters]
    assert_matches(function, lambda x, w0, b0, w1, b1: formula(1, 2)(x, w0, w1, b0, b1), [x, *others], 2)
    module.load_state_dict(dict(zip(module.state_dict(), others)), assign=True)
    for clone in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert clone.weights[1] is clone.weight_1
        assert_close(clone(x), function(x, *others))


def test_initialisation():
    torch.manual_seed(1)
    module = MLP([3, 5, 2])
    torch.manual_seed(1)
    spreads = [((5, 3), 2 / 8), ((2, 5), 2 / 7), ((5,), 1 / 5), ((2,), 1 / 2)]
    for got, (shape, variance) in zip(module.weights + module.biases, spreads, strict=True):
        assert_close(got, torch.randn(shape) * variance**0.5)


def test_the_older_relu_argument():
    modules = [MLP([2, 2], relu=True), MLP([2, 2], True, True), MLP([2, 2], relu=False)]
    assert [module.activation for module in modules] == [1, 1, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MLP([4]), ValueError, "at least one layer"),
        (lambda: MLP([4, 2], activation="sigmoid", relu=True), TypeError, "only activation"),
        (lambda: MLP([4, 2, 2])(torch.ones(3, 5)), RuntimeError, "layer 1 of 2.*5 features"),
        (lambda: MLP([4, 2])(torch.ones(3, 4).half()), RuntimeError, "weight has dtype"),
        (lambda: MLP([4, 2])(torch.ones(3, 4).long()), RuntimeError, "floating-point"),
        (lambda: MLP([4, 2])(torch.ones(3, 4, device="meta")), RuntimeError, "is on cpu"),
        (lambda: mlp_function(1, 1, torch.ones(3, 4), torch.ones(2, 4)), TypeError, "every bias"),
        (lambda: mlp_function(0, 3, torch.ones(3, 4), torch.ones(2, 4)), TypeError, "activation is 3"),
        (lambda: mlp_function(1, 1, torch.ones(3, 4), torch.ones(2, 4), torch.ones(1)), RuntimeError, "bias has shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_host_sync_and_cuda_graph(gpu):
    leaves = [t.requires_grad_() for t in arguments([300], [16, 64, 32], 1, gpu, torch.float16)]

    def step():
        return torch.autograd.grad(mlp_function(1, 1, *leaves).sum(), leaves)

    results = replayed(step, leaves[0].neg_)
    with no_host_sync():
        wanted = step()
    for got, want in zip(results, wanted):
        assert_close(got, want)


@pytest.mark.huge
def test_over_two_billion_elements(gpu):
    rows, width = 2**20 + 8, 2048
    x = torch.zeros(rows, 8, device=gpu, dtype=torch.bfloat16)
    x[-3:] = 1
    weight = torch.ones(width, 8, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.full((width,), -1.0, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    y = mlp_function(1, 1, x, weight, bias)
    y.backward(torch.ones_like(y))
    assert (bias.grad == 3).all() and (weight.grad == 3).all()
