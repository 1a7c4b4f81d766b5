"""Each declared operation under torch.compile and export, and as registered operators."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from apex._doctor.examples import outputs_of, outputs_of_twin, suits_kernels
from apex._ops.catalogue import OPERATIONS
from apex._ops.cross_entropy import cross_entropy
from apex._ops.focal_loss import focal_loss
from apex._ops.group_norm.operation import GROUP_NORM
from apex._ops.rope.function import ROPE
from apex._ops.row_norm.operation import ROW_NORM
from apex._ops.scaled_softmax import scaled_softmax
from apex._runtime.operation import Operation
from apex.contrib.focal_loss.focal_loss import FocalLoss
from apex.contrib.group_norm.group_norm import torch_group_norm
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization.fused_layer_norm import FusedRMSNormAffineFunction
from apex.transformer.functional.fused_rope import FusedRoPEFunc
from apex.transformer.functional.fused_softmax import ScaledMaskedSoftmax
from support import assert_close


def labels(x):
    return torch.arange(x.shape[0], device=x.device)


# Calls of public Functions, with the arguments of the operation's example.
PUBLIC = {
    cross_entropy: lambda *a: SoftmaxCrossEntropyLoss.apply(*a),
    focal_loss: lambda *a: FocalLoss.apply(*a),
    scaled_softmax: lambda *a: ScaledMaskedSoftmax.apply(*a[:3]),
    ROW_NORM: lambda x, weight, *_: FusedRMSNormAffineFunction.apply(x, weight, (24,), 1e-5),
    GROUP_NORM: lambda x, weight, bias, *_: torch_group_norm(x, 2, weight, bias, 1e-5, "silu"),
    ROPE: lambda x, angles, *_: FusedRoPEFunc.apply(x, angles, True),
}
REGISTERED = [operation for operation in OPERATIONS if operation.has_operators]
each = pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def twin(operation, arguments):
    return joined(outputs_of_twin(operation, arguments))


def called(operation, arguments):
    return joined(outputs_of(operation, arguments))


def joined(outputs):
    return torch.cat([output.flatten() for output in outputs]) if outputs[1:] else outputs[0]


def skip_without_kernels(operation, device, dtype=torch.float32):
    if not suits_kernels(operation, operation.example(torch.randn(5, 24, device=device, dtype=dtype))):
        pytest.skip("it is built around an operator that PyTorch lacks for this device or dtype")


def both_ways(function, rows, device):
    torch.manual_seed(rows)
    x = torch.randn(rows, 24, device=device, requires_grad=True)
    y = function(x)
    return y, *torch.autograd.grad(y, x, torch.randn_like(y))


def test_every_operation_is_listed():
    assert [kind for kind in Operation.__subclasses__() if not any(isinstance(o, kind) for o in OPERATIONS)] == []


@pytest.mark.parametrize("operation", REGISTERED, ids=lambda operation: operation.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_opcheck(operation, dtype, kernel_device):
    skip_without_kernels(operation, kernel_device, dtype)
    x = torch.randn(24, 5, device=kernel_device, dtype=dtype).T
    arguments, count = operation.example(x), operation.differentiable
    tensors, options = arguments[: operation.tensors], tuple(operation.check(*arguments))
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors[:count]]
    torch.library.opcheck(operation.forward_operator.operator, (*leaves, *tensors[count:], *options))
    results, wanted = operation.forward(*tensors, *options), [[True] * count] if count > 1 else []
    kept = operation.kept(tensors, results, options)
    grads = [None if result is None else torch.randn_like(result) for result in results[: operation.flowing]]
    torch.library.opcheck(operation.backward_operator.operator, (*grads, *kept, *options, *wanted))


@pytest.mark.parametrize(
    ("operation", "way"),
    [*itertools.product(REGISTERED, ["called", "checkpointed"]), *itertools.product(PUBLIC, ["public Function"])],
    ids=lambda value: getattr(value, "name", value),
)
def test_compiled_code_runs_the_kernels_for_any_number_of_rows(operation, way, kernel_device, launches):
    skip_without_kernels(operation, kernel_device)
    arguments, public = operation.example, PUBLIC.get(operation)

    def call(x):
        given = arguments(x * 2)
        return public(*given) if way == "public Function" else called(operation, given)

    function = (lambda x: checkpoint(call, x, use_reentrant=False)) if way == "checkpointed" else call
    backend = "inductor" if kernel_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for rows in 5, 7:
        launches.clear()
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            found = both_ways(compiled, rows, kernel_device)
        assert len(launches) >= 2  # nothing else in the function launches any
        for got, want in zip(found, both_ways(lambda x: twin(operation, arguments(x * 2)), rows, kernel_device)):
            assert_close(got, want)


@each
def test_in_the_compilers_cuda_graphs(operation, gpu):
    arguments = operation.example
    compiled = torch.compile(lambda x: called(operation, arguments(x * 2)), fullgraph=True, mode="reduce-overhead")
    for _ in range(12):
        x = torch.randn(5, 24, device=gpu, requires_grad=True)
        found = [(y := compiled(x)).clone(), torch.autograd.grad(y.square().sum(), x)[0].clone()]
        wanted = [y := twin(operation, arguments(x * 2)), *torch.autograd.grad(y.square().sum(), x)]
        for got, want in zip(found, wanted):
            assert_close(got, want, roundings=2)


@each
@pytest.mark.parametrize("strict", [False, True])
def test_export_sees_only_standard_operators(operation, strict, kernel_device):
    arguments = operation.example

    class Model(torch.nn.Module):
        def forward(self, x):
            return called(operation, arguments(x))

    x = torch.randn(5, 24, device=kernel_device)
    program = torch.export.export(Model(), (x,), strict=strict)
    assert "ops.apex" not in program.graph_module.code
    assert_close(program.module()(x), Model()(x))


@each
def test_a_transform_inside_compiled_code_takes_the_twin(operation, kernel_device):
    if operation.name.startswith("float8") and torch.__version__ < "2.9":
        pytest.skip("its twin is an autograd Function, which this compiler cannot trace under a transform")
    arguments = operation.example
    gradient = torch.func.grad(lambda x: called(operation, arguments(x)).square().sum())
    x = torch.randn(5, 24, device=kernel_device)
    assert_close(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x), gradient(x))


def test_an_option_given_as_a_tensor_is_read_at_each_call(device):
    x, scale = torch.randn(2, 8, device=device), torch.ones(())
    for value in 1.0, 3.0:
        assert_close(scaled_softmax(x, None, scale.fill_(value), False), (x * value).softmax(1))


@pytest.mark.parametrize(
    ("rows", "classes", "backend", "is_operator"),
    [(4096, 1024, "", True), (4096, 1024, "torch", False), (4095, 1024, "", False), (4096, 1025, "", False)],
)
def test_by_default_only_what_gains_is_an_operator(rows, classes, backend, is_operator, monkeypatch):
    monkeypatch.setenv("APEX_BACKEND", backend)
    monkeypatch.setattr("apex._runtime.gate._working", {torch.device("meta")})
    graphs, x = [], torch.empty(rows, classes, device="meta")
    compiled = torch.compile(
        lambda x: cross_entropy(x, labels(x), 0.0, 0),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph.code) or (lambda *_: [x[:, 0]]),
    )
    compiled(x)
    assert ["ops.apex" in code for code in graphs] == [is_operator]


@pytest.mark.parametrize("operation", [cross_entropy, ROW_NORM], ids=lambda operation: operation.name)
def test_rows_that_depend_on_the_data(operation, kernel_device):
    if operation is cross_entropy and torch.__version__ < "2.9":
        pytest.skip("PyTorch's own log_softmax cannot be compiled for them")
    weight = torch.rand(24, device=kernel_device)

    def call(x):
        x = x[x[:, 0] > 0]
        return operation(
            *((x, weight, None, ((24,), 1e-5, False)) if operation is ROW_NORM else (x, labels(x), 0.1, 0))
        )

    x = torch.randn(9, 24, device=kernel_device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(torch.compile(call, fullgraph=True, backend="aot_eager")(x), call(x))
