"""SyncBatchNorm stands in for torch.nn's layers: in converted models, under amp and under PyTorch's transforms."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.contrib.cudnn_gbn import GroupBatchNorm2d
from apex.contrib.groupbn import BatchNorm2d_NHWC
from apex.parallel import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group
from support import assert_close, torchscript
from support.batch_norm import check_step, formula, make_layer, randomised, widened

TRANSFORMS = {
    "compile": lambda norm, x: torch.compile(norm, fullgraph=True, backend="aot_eager"),
    "dynamic": lambda norm, x: torch.compile(norm, fullgraph=True, backend="eager", dynamic=True),
    "export": lambda norm, x: torch.export.export(norm, (x,)).module(),
    "trace": lambda norm, x: torchscript.trace(norm, x[:2]),
    "fx": lambda norm, x: torch.fx.symbolic_trace(nn.Sequential(norm)),
    "checkpoint": lambda norm, x: lambda x: checkpoint(norm, x, use_reentrant=False),
    "deepcopy": lambda norm, x: copy.deepcopy(norm),
    "pickle": lambda norm, x: pickle.loads(pickle.dumps(norm)),
}


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.stack([y, torch.autograd.grad(y.sin().sum(), x)[0]])


def images(device):
    return torch.randn(3, 4, 2, 2, device=device).contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_change_no_value(kernel_device, transform, training):
    torch.compiler.reset()
    norm, x = make_layer(4, kernel_device).train(training), images(kernel_device)
    assert_close(with_gradient(TRANSFORMS[transform](norm, x), x), with_gradient(norm, x), roundings=2)


def test_jacobians_agree_in_every_mode(kernel_device):
    norm, x = make_layer(4, kernel_device, track_running_stats=False), torch.randn(4, 4, device=kernel_device)
    want = torch.autograd.functional.jacobian(norm, x)
    assert_close(torch.autograd.functional.jacobian(norm, x, vectorize=True), want, 4)
    assert_close(torch.func.jacrev(norm)(x), want, 4)
    assert_close(torch.func.jacfwd(norm)(x), want, 4)
    assert_close(torch.vmap(norm)(torch.stack([x, x]))[1], norm(x), 2)


@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_of_a_gradient(device, training):
    def penalty_gradients(y, inputs):
        gradients = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    norm = make_layer(4, device, fuse_relu=True).train(training)
    inputs = [images(device).requires_grad_(), images(device).requires_grad_(), norm.weight, norm.bias]
    wide = list(map(widened, inputs))
    wanted = penalty_gradients(formula(norm, *wide)[0], wide)
    for got, want in zip(penalty_gradients(norm(*inputs[:2]), inputs), wanted):
        assert_close(got, want, roundings=4)


def test_meta_fake_inference_mode_and_hooks_on_saved_tensors(kernel_device):
    from torch._subclasses import FakeTensorMode

    norm, x = make_layer(4, kernel_device), images(kernel_device)
    want = with_gradient(norm, x)
    with torch.inference_mode():
        assert_close(norm(x), want[0])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_close(with_gradient(norm, x), want)
    assert_close(with_gradient(lambda x: norm(x).mul_(1), x), want)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert norm.eval()(x).shape == x.shape
    assert with_gradient(norm.to("meta").train(), x.to("meta")).shape == want.shape


@pytest.mark.filterwarnings("ignore")
def test_onnx():
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    norm, x = make_layer(2, channel_last=True, fuse_relu=True).eval(), images("cpu")
    torch.onnx.export(norm, (x,), file := io.BytesIO(), dynamo=False, opset_version=15)
    model = onnx.load_from_string(file.getvalue())
    assert "BatchNormalization" in [node.op_type for node in model.graph.node]
    for node in model.graph.node:  # with this attribute, the evaluator takes the node for one in training
        for attribute in [attribute for attribute in node.attribute if attribute.name == "momentum"]:
            node.attribute.remove(attribute)
    (y,) = ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), norm(x))


@pytest.mark.parametrize(
    "level, keep, dtype",
    [
        ("O1", None, torch.float32),
        ("O2", None, torch.float32),
        ("O2", False, torch.float16),
        ("O3", True, torch.float32),
        ("O3", None, torch.float16),
    ],
)
def test_amp_treats_it_as_it_does_pytorchs_layer(device, level, keep, dtype):
    models = [nn.Sequential(nn.Linear(8, 8, bias=False), randomised(nn.BatchNorm1d(8))).to(device)]
    models.append(convert_syncbn_model(copy.deepcopy(models[0])))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    amp.initialize(models, optimizers, opt_level=level, keep_batchnorm_fp32=keep, loss_scale=8.0, verbosity=0)
    x, dy = torch.randn(2, 5, 8, 8, device=device)
    seen = []
    models[1][1].register_forward_hook(lambda layer, inputs, y: seen.extend((inputs[0].dtype, y.dtype)))
    for model, optimizer in zip(models, optimizers):
        with amp.scale_loss((model(x).float() * dy).mean(), optimizer) as loss:
            loss.backward()
        optimizer.step()
    assert seen == [torch.float16] * 2
    assert models[1][1].weight.dtype == models[1][1].running_var.dtype == dtype
    for got, want in zip(*(model.state_dict().values() for model in reversed(models))):
        assert_close(got, want, roundings=2, dtype=torch.float16)


def test_conversion_keeps_the_tensors_the_options_and_the_modes():
    shared = nn.BatchNorm2d(4, eps=0.01, momentum=None).double().eval().requires_grad_(False)
    bare = nn.BatchNorm1d(4, affine=False, track_running_stats=False)
    inner = nn.Sequential(shared, nn.InstanceNorm2d(4), shared, bare, BatchNorm2d_NHWC(4, fuse_relu=True))
    model = nn.ModuleDict({"inner": inner, "again": shared, "nothing": None})
    before = model.state_dict(keep_vars=True)
    assert convert_syncbn_model(model, process_group="a group") is model
    assert [type(layer) for layer in inner] == [SyncBatchNorm, nn.InstanceNorm2d, *[SyncBatchNorm] * 3]
    assert inner[0] is inner[2] is model["again"]
    assert (inner[0].eps, inner[0].momentum, inner[0].training, inner[0].process_group) == (
        0.01,
        None,
        False,
        "a group",
    )
    assert inner[3].training and not (inner[3].affine or inner[3].track_running_stats)
    assert inner[4].fuse_relu and inner[4].channel_last
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)


def test_a_bare_layer_is_converted_and_shares_checkpoints():
    new = convert_syncbn_model(randomised(nn.BatchNorm1d(4)), channel_last=True)
    check_step(new, torch.randn(5, 3, 4))
    nn.BatchNorm1d(4).load_state_dict(new.state_dict())


def test_what_cannot_be_converted_leaves_the_model_alone():
    computed = nn.utils.parametrize.register_parametrization(nn.BatchNorm1d(4), "weight", nn.Softplus())
    for layer, message in ((nn.LazyBatchNorm1d(), "1 is a lazy batch norm"), (computed, "1 computes its weight")):
        model = nn.Sequential(nn.BatchNorm1d(4), layer)
        with pytest.raises(ValueError, match=message):
            convert_syncbn_model(model)
        assert type(model[0]) is nn.BatchNorm1d


def test_losing_a_subclass_forward_warns():
    class WithTanh(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).tanh()

    with pytest.warns(UserWarning, match="WithTanh, whose own forward is lost"):
        convert_syncbn_model(WithTanh(4))


def test_groups_need_a_default_group():
    assert create_syncbn_process_group(0) is None
    for make in (create_syncbn_process_group, lambda size: GroupBatchNorm2d(4, size)):
        with pytest.raises(RuntimeError, match="init_process_group"):
            make(2)


def test_nhwc_layer_in_one_process(device):
    layer = randomised(BatchNorm2d_NHWC(8, fuse_relu=True)).to(device)
    layer.eps, layer.momentum = 0.2, 0.5
    x, z = torch.randn(2, 2, 5, 8, 8, device=device).half()
    check_step(layer, x, z)
    with pytest.raises(AssertionError, match="fuse_relu=True"):
        BatchNorm2d_NHWC(8)(x, z)


def test_channels_last_layer_in_one_process(device):
    layer, x = randomised(GroupBatchNorm2d(4, 1)).to(device), images(device).contiguous()
    assert check_step(layer, x)["y"].is_contiguous(memory_format=torch.channels_last)
    with torch.autocast(device.type, torch.float16):
        assert layer(x).dtype == torch.float16
    with pytest.raises(ValueError, match="must be 4-D"):
        layer(x[0])
    assert (layer.group_id, layer.group_rank) == (0, 0)
