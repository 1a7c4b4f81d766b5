"""Group norm and instance norm stand in for torch.nn's layers, so PyTorch must be able to do the same with them."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from apex.contrib.group_norm import GroupNorm
from apex.normalization import InstanceNorm3dNVFuser
from support import assert_close, torchscript

NORMS = {
    "silu": lambda: GroupNorm(2, 4, act="silu"),
    "bare": lambda: GroupNorm(2, 4, affine=False),
    "instance": lambda: InstanceNorm3dNVFuser(4, affine=True),
}
TRANSFORMS = {
    "compile": lambda norm, x: torch.compile(norm, fullgraph=True, backend="aot_eager"),
    "dynamic": lambda norm, x: torch.compile(norm, fullgraph=True, backend="eager", dynamic=True),
    "export": lambda norm, x: torch.export.export(norm, (x,)).module(),
    "strict export": lambda norm, x: torch.export.export(norm, (x,), strict=True).module(),
    "script": lambda norm, x: torchscript.script(norm),
    "trace": lambda norm, x: torchscript.trace(norm, x[:1]),
    "fx": lambda norm, x: torch.fx.symbolic_trace(torch.nn.Sequential(norm)),
    "vmap": lambda norm, x: lambda x: torch.vmap(norm)(x[:, None])[:, 0],
    "checkpoint": lambda norm, x: lambda x: checkpoint(norm, x, use_reentrant=False),
    "deepcopy": lambda norm, x: copy.deepcopy(norm),
    "pickle": lambda norm, x: pickle.loads(pickle.dumps(norm)),
}


@pytest.fixture(params=NORMS)
def norm(request):
    module = NORMS[request.param]()
    for parameter in module.parameters():
        parameter.data += torch.rand(4)
    return module


@pytest.fixture
def x():
    return torch.randn(2, 2, 3, 2, 4).movedim(-1, 1)


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.stack([y, torch.autograd.grad(y.sin().sum(), x)[0]])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_change_no_value(norm, x, transform, kernel_device):
    torch.compiler.reset()
    norm, x = norm.to(kernel_device), x.to(kernel_device)
    assert_close(with_gradient(TRANSFORMS[transform](norm, x), x), with_gradient(norm, x))


def test_jacobians_agree_in_every_mode(norm, x, kernel_device):
    norm, x = norm.to(kernel_device), x[:1, :, :1, :, :1].to(kernel_device)
    want = torch.autograd.functional.jacobian(norm, x)
    assert_close(torch.autograd.functional.jacobian(norm, x, vectorize=True), want, 4)
    assert_close(torch.func.jacrev(norm)(x), want, 4)
    assert_close(torch.func.jacfwd(norm)(x), want, 4)


def test_meta_fake_and_inference_mode(norm, x, kernel_device):
    from torch._subclasses import FakeTensorMode

    norm, x = norm.to(kernel_device), x.to(kernel_device)
    want = norm(x)
    with torch.inference_mode():
        assert_close(norm(x), want)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert norm(x).stride() == x.stride()
    assert with_gradient(norm.to("meta"), x.to("meta")).shape == (2, *x.shape)


def test_the_output_may_be_edited_in_place(norm, x, device):
    norm, x = norm.to(device), x.to(device)
    assert_close(with_gradient(lambda x: norm(x).mul_(2), x), with_gradient(lambda x: norm(x) * 2, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(norm, x, dynamo):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    if dynamo:
        model = torch.onnx.export(norm.eval(), (x,), dynamo=True, verbose=False).model_proto
    else:
        torch.onnx.export(norm.eval(), (x,), file := io.BytesIO(), dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    (y,) = ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), norm(x))


def test_dtensor_and_fsdp2(norm, x):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor, init_device_mesh

    want = with_gradient(norm, x)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        replicated = distribute_module(copy.deepcopy(norm), mesh)
        if torch.__version__ >= "2.13":  # in 2.11, PyTorch's own layers take no DTensor either
            assert_close(with_gradient(replicated, distribute_tensor(x, mesh, [Shard(0)])).full_tensor(), want)
        assert_close(with_gradient(fully_shard(norm, mesh=mesh), x), want)
    finally:
        dist.destroy_process_group()
