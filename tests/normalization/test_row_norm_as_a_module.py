"""The norms stand in for torch.nn's layers, so whatever PyTorch can do with those it must do with these."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction, FusedRMSNormFunction
from support import assert_close, torchscript

NORMS = {
    "layer": lambda: FusedLayerNorm(8),
    "bare": lambda: FusedLayerNorm(8, elementwise_affine=False),
    "no bias": lambda: FusedLayerNorm(8, bias=False),
    "default eps of torch": lambda: FusedRMSNorm(8, eps=None),
    "rms": lambda: FusedRMSNorm(8, memory_efficient=True),
    "mixed": lambda: MixedFusedLayerNorm(8, sequence_parallel_enabled=True),
    "fast": lambda: FastLayerNorm(8, use_1p=True),
}


@pytest.fixture(params=NORMS)
def norm(request):
    module = NORMS[request.param]()
    for parameter in module.parameters():
        parameter.data += torch.rand(8)
    return module


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.stack([y, torch.autograd.grad(y.sin().sum(), x)[0]])


TRANSFORMS = {
    "compile": lambda norm, x: torch.compile(norm, fullgraph=True, backend="aot_eager"),
    "export": lambda norm, x: torch.export.export(norm, (x,)).module(),
    "strict export": lambda norm, x: torch.export.export(norm, (x,), strict=True).module(),
    "script": lambda norm, x: torchscript.script(norm),
    "trace": lambda norm, x: torchscript.trace(norm, x[:2]),
    "fx": lambda norm, x: torch.fx.symbolic_trace(torch.nn.Sequential(norm)),
    "vmap": lambda norm, x: torch.vmap(norm),
    "checkpoint": lambda norm, x: lambda x: checkpoint(norm, x, use_reentrant=False),
    "deepcopy": lambda norm, x: copy.deepcopy(norm),
    "pickle": lambda norm, x: pickle.loads(pickle.dumps(norm)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_change_no_value(norm, transform, kernel_device):
    torch.compiler.reset()
    norm, x = norm.to(kernel_device), torch.randn(3, 5, 8, device=kernel_device)
    assert_close(with_gradient(TRANSFORMS[transform](norm, x), x), with_gradient(norm, x))


def test_compile_keeps_the_dtype_rules():
    torch.compiler.reset()
    norm = torch.compile(FusedRMSNorm(8).half(), fullgraph=True, backend="aot_eager")
    assert norm(torch.randn(2, 8)).dtype == torch.float16
    with torch.autocast("cpu", torch.bfloat16):
        assert norm(torch.randn(2, 8)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: FusedLayerNormAffineFunction.apply(x, w + 1, w, (8,), 1e-5),
        lambda x, w: FusedRMSNormFunction.apply(x, (8,), 1e-5, True),
        lambda x, w: FastLayerNormFN.apply(x, w, 2 * w, 1e-5),
    ],
)
def test_functions_compile_and_batch(call, kernel_device):
    torch.compiler.reset()
    x, weight = torch.randn(3, 8, device=kernel_device), torch.rand(8, device=kernel_device)
    want = with_gradient(lambda x: call(x, weight), x)
    for function in (torch.compile(call, fullgraph=True, backend="aot_eager"), torch.vmap(call, (0, None))):
        assert_close(with_gradient(lambda x, function=function: function(x, weight), x), want)


def test_a_subclass_of_a_function_keeps_its_backward(device):
    class Doubled(FusedRMSNormFunction):
        @staticmethod
        def backward(ctx, grad):
            return FusedRMSNormFunction.backward(ctx, 2 * grad)

    x = torch.randn(3, 8, device=device)
    doubled, plain = (with_gradient(lambda x, f=f: f.apply(x, (8,), 1e-5), x) for f in (Doubled, FusedRMSNormFunction))
    assert_close(doubled[1], 2 * plain[1])


def test_jacobians_agree_in_every_mode(norm, kernel_device):
    norm, x = norm.to(kernel_device), torch.randn(8, device=kernel_device)
    want = torch.autograd.functional.jacobian(norm, x)
    assert_close(torch.autograd.functional.jacobian(norm, x, vectorize=True), want)
    assert_close(torch.func.jacrev(norm)(x), want)
    assert_close(torch.func.jacfwd(norm)(x), want)


def test_meta_fake_and_inference_mode(norm, kernel_device):
    from torch._subclasses import FakeTensorMode

    norm, x = norm.to(kernel_device), torch.randn(3, 8, device=kernel_device)
    want = norm(x)
    with torch.inference_mode():
        assert_close(norm(x), want)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert norm(x).shape == x.shape
    assert with_gradient(norm.to("meta"), x.to("meta")).shape == (2, 3, 8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm, FastLayerNorm])
def test_onnx(kind, dynamo):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    norm, x = kind(8).eval(), torch.randn(3, 8)
    if dynamo:
        model = torch.onnx.export(norm, (x,), dynamo=True, verbose=False).model_proto
    else:
        torch.onnx.export(norm, (x,), file := io.BytesIO(), dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    (y,) = ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), norm(x))


def test_dtensor_and_fsdp2(norm):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor, init_device_mesh

    x = torch.randn(4, 8)
    want = with_gradient(norm, x)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        replicated = distribute_module(copy.deepcopy(norm), mesh)
        assert_close(with_gradient(replicated, distribute_tensor(x, mesh, [Shard(0)])).full_tensor(), want)
        assert_close(with_gradient(fully_shard(norm, mesh=mesh), x), want)
    finally:
        dist.destroy_process_group()


def test_a_module_pickled_before_memory_efficient_existed():
    norm = FusedLayerNorm(8)
    del norm.memory_efficient, norm.use_1p
    x = torch.randn(2, 8)
    assert_close(pickle.loads(pickle.dumps(norm))(x), torch.nn.functional.layer_norm(x, (8,)))


def test_mixed_norms_warn_about_elementwise_affine():
    with pytest.warns(UserWarning, match="always affine"):
        MixedFusedLayerNorm(8, elementwise_affine=True)


def test_cast_if_autocast_enabled():
    from apex._autocast_utils import _cast_if_autocast_enabled

    arguments = torch.ones(1), torch.ones(1).double(), torch.arange(2), 3
    assert _cast_if_autocast_enabled(*arguments)[0].dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        cast = _cast_if_autocast_enabled(*arguments)
    assert [getattr(value, "dtype", value) for value in cast] == [torch.bfloat16, torch.float64, torch.int64, 3]
