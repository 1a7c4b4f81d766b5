import contextlib
import copy
import functools
import gc
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from apex import uses_kernels
from apex._runtime.torch_private import shortcuts
from apex.nn import MLP, GatedMLP
from apex.nn.functional import gated_mlp, joined_gated_mlp, mlp
from support import FLOATS, assert_close, no_host_sync, saved_tensors
from support.memory import Budget

FORMS = ["plain", "separate", "gate_first", "up_first"]
ACTIVATIONS = {
    "silu": lambda z: z * z.sigmoid(),
    "gelu": lambda z: z * torch.special.ndtr(z),
    "gelu_tanh": lambda z: z * (1 + ((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)).tanh()) / 2,
    "relu": torch.relu,
}
MODULES = {"plain": MLP, "separate": GatedMLP, "gate_first": functools.partial(GatedMLP, joined=True)}
each_form = pytest.mark.parametrize("form", FORMS)
each_module = pytest.mark.parametrize("form", MODULES)


class Problem:
    """`tensors` are the input, and then each layer's weight and bias."""

    def __init__(self, device, form, shape=(2, 5, 8), hidden=24, dtype=torch.float32, bias=True, out=None, **options):
        self.form, self.dtype, self.options = form, dtype, {"activation": "gelu", "transposed": False} | options
        features = shape[-1]
        before = {"plain": [hidden], "separate": [hidden, hidden]}.get(form, [2 * hidden])
        tensors = [torch.randn(shape)]
        for outputs, inputs in [*[(width, features) for width in before], (out or features, hidden)]:
            weight = torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5
            tensors.append(weight.T.contiguous() if self.options["transposed"] else weight)
            tensors.append(torch.randn(outputs) if bias else None)
        self.tensors = [None if t is None else t.to(device, dtype).requires_grad_() for t in tensors]

    @property
    def leaves(self):
        return [t for t in self.tensors if t is not None and t.requires_grad]

    def __call__(self, *tensors):
        x, *others = tensors or self.tensors
        if self.form == "plain":
            return mlp(x, *others, **self.options)
        if self.form == "separate":
            return gated_mlp(x, *others[::2], *others[1::2], **self.options)
        return joined_gated_mlp(x, *others[::2], *others[1::2], gate_first=self.form == "gate_first", **self.options)

    def formula(self):
        x, *others = [None if t is None else t.double() for t in self.tensors]
        weights = [weight.T if self.options["transposed"] else weight for weight in others[::2]]
        *before, down = zip(weights, others[1::2])
        z = torch.cat([F.linear(x, *layer) for layer in before], -1)
        activate, half = ACTIVATIONS[self.options["activation"]], z.shape[-1] // 2
        if self.form == "plain":
            return F.linear(activate(z), *down)
        left, right = z[..., :half], z[..., half:]
        return F.linear(left * activate(right) if self.form == "up_first" else activate(left) * right, *down)

    def assert_gradients(self, found, grad):
        """Eight roundings: on the twin, those of z, its activation, dh, two products, dz and two terms of dx."""
        wanted = torch.autograd.grad(self.formula(), self.leaves, grad.double())
        for got, want, leaf in zip(found, wanted, self.leaves, strict=True):
            assert got.dtype == leaf.dtype
            assert_close(got, want, 8, self.dtype)

    def check(self, y=None, grad=None):
        y = self() if y is None else y
        grad = torch.randn_like(y) if grad is None else grad
        assert y.dtype == self.dtype
        assert_close(y, self.formula(), 5)
        self.assert_gradients(torch.autograd.grad(y, self.leaves, grad), grad)


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket.__name__ in ("mm", "addmm", "addmm_")
        return function(*args, **(kwargs or {}))


class Room(Budget):
    def allocate(self, tensor):
        if tensor.is_cpu and tensor.nbytes > self.left and uses_kernels("cpu"):
            gc.collect()  # the interpreter leaves its arguments in a cycle
        super().allocate(tensor)


@each_form
@pytest.mark.parametrize(
    ("activation", "dtype"), [*itertools.product(["silu", "gelu", "gelu_tanh"], FLOATS), ("relu", torch.float32)]
)
def test_values_and_gradients(form, activation, dtype, device):
    for _ in range(2):  # the second call is replayed
        Problem(device, form, dtype=dtype, activation=activation, bias=activation != "silu").check()


@given(
    st.sampled_from(FORMS),
    st.sampled_from([(8,), (1, 13), (70, 16), (3, 3, 5), (2, 1, 3, 8)]),
    st.sampled_from([1, 7, 20, 64, 131, 264]),
    st.sampled_from([None, 3, 136]),
    st.booleans(),
    st.booleans(),
)
def test_any_sizes(device, form, shape, hidden, out, bias, transposed):
    Problem(device, form, shape, hidden, bias=bias, out=out, transposed=transposed).check()


@each_form
@pytest.mark.parametrize("bias", [False, True])
def test_programs_that_take_several_tiles(form, bias, kernel_device, monkeypatch):
    monkeypatch.setattr("apex._kernels.elementwise.mlp.MOST_LANES", 2)
    Problem(kernel_device, form, (67, 8), 136, bias=bias).check()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_over_its_whole_range(activation, device):
    far = torch.tensor([-1e4, -200, -90, -20, 0, 20, 90, 200, 1e4, torch.nan])
    z = torch.cat([torch.linspace(-9, 9, 500), far]).to(device)[:, None].requires_grad_()
    one = torch.ones(1, 1, device=device)
    y, exact = mlp(z, one, None, one, activation=activation), ACTIVATIONS[activation](z.double())
    slopes = [torch.autograd.grad(value.sum(), z)[0] for value in (y, exact)]
    for got, want in (y, exact), slopes:  # element by element, as the large ones would hide the rest
        torch.testing.assert_close(got.double(), want.double(), rtol=1e-5, atol=2e-6, equal_nan=True)


@each_form
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", ["reversed", "gaps", "offset"])
def test_strides(form, transposed, layout, device):
    def arranged(t):
        if layout == "reversed":
            return t.transpose(0, -1).contiguous().transpose(0, -1)
        if layout == "gaps":
            return torch.stack([t, t], -1)[..., 1]
        return torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t)

    problem = Problem(device, form, transposed=transposed)
    problem.tensors = [arranged(t.detach()).requires_grad_() for t in problem.tensors]
    problem.check(y := problem(), arranged(torch.randn_like(y)))
    problem.check(problem(), torch.ones((), device=device).expand_as(y))
    if layout == "reversed":
        weights = problem.tensors[1::2]
        assert [g.stride() for g in torch.autograd.grad(problem().sum(), weights)] == [w.stride() for w in weights]


@each_form
@pytest.mark.parametrize(("shape", "hidden"), [((0, 8), 8), ((2, 0, 8), 8), ((3, 8), 0), ((3, 0), 8)])
def test_empty_input(form, shape, hidden, device):
    Problem(device, form, shape, hidden).check()


@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_backward_inside", [False, True])
def test_autocast_with_float32_weights(form, dtype, is_backward_inside, device):
    problem = Problem(device, form, dtype=dtype)
    problem.tensors = [t.detach().float().requires_grad_() for t in problem.tensors]
    with torch.autocast(device.type, dtype):
        y, saved = saved_tensors(problem)
        assert {t.dtype for t in saved} == {dtype}
    with torch.autocast(device.type, dtype, enabled=is_backward_inside):
        problem.check(y)


def test_autocast_around_backward_alone_changes_nothing(device):
    problem = Problem(device, "separate")
    y = problem()
    with torch.autocast(device.type, torch.bfloat16):
        problem.check(y)


@pytest.mark.parametrize("form", FORMS[:3])
def test_frozen_parts_cost_no_product(form, device):
    problem = Problem(device, form)
    count = len(problem.tensors)
    places = set(range(count))
    for trained in [places, {0, *range(2, count, 2)}, *[{p} for p in places], *[places - {p} for p in places]]:
        for place, tensor in enumerate(problem.tensors):
            tensor.requires_grad_(place in trained)
        grad = torch.randn_like(y := problem())
        with Products() as products:
            found = torch.autograd.grad(y, problem.leaves, grad)
        problem.assert_gradients(found, grad)
        for_input, for_hidden = (0 in trained) * (count // 2 - 1), min(trained) < count - 2
        assert products.count == for_input + for_hidden + sum(place % 2 for place in trained)


def test_one_weight_as_gate_and_up(device):
    problem = Problem(device, "separate")
    problem.tensors[3:5] = problem.tensors[1:3]
    problem.check()


@each_form
def test_a_second_backward(form, device):
    problem = Problem(device, form)
    y = problem()
    for retains in True, True, False:
        grad = torch.randn_like(y)
        problem.assert_gradients(torch.autograd.grad(y, problem.leaves, grad, retain_graph=retains), grad)
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


@pytest.mark.skipif(not shortcuts._unpack_hook, reason="with this PyTorch nothing is overwritten")
def test_a_backward_that_fails_is_not_repeated_on_what_it_overwrote(kernel_device, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    y = Problem(kernel_device, "separate")()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr("apex._ops.mlp.passes.weight_gradient", fail)
        y.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_form
def test_double_backward(form, device):
    problem = Problem(device, form)

    def of_penalty(y):
        gradients = torch.autograd.grad(y.square().sum(), problem.leaves, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), problem.leaves)

    for got, want in zip(of_penalty(problem()), of_penalty(problem.formula())):
        assert_close(got, want, 2)


def test_batched_gradients_and_lazy_zeros(device):
    problem = Problem(device, "separate")
    grads = torch.randn(2, *(y := problem()).shape, device=device)
    found = torch.autograd.grad(y, problem.leaves, grads, is_grads_batched=True)
    problem.assert_gradients([batch[1] for batch in found], grads[1])
    assert not any(g.any() for g in torch.autograd.grad(problem().sgn().sum(), problem.leaves))


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "hooks": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default]),
    },
}


@each_form
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing(form, kind, device):
    problem = Problem(device, form)
    y = checkpoint(lambda x: problem(x, *problem.tensors[1:]), problem.tensors[0], **CHECKPOINTS[kind])
    for retains in [False] if kind == "selective" else [True, False]:
        y.backward(grad := torch.randn_like(y), retain_graph=retains)
        problem.assert_gradients([leaf.grad for leaf in problem.leaves], grad)
        for leaf in problem.leaves:
            leaf.grad = None


@each_form
@pytest.mark.parametrize("kind", ["held", "shared", "strided"])
def test_what_a_saved_tensor_hook_gives_back_is_only_read(form, kind, device):
    held = []

    def pack(tensor):
        tensor = tensor.detach()
        if kind == "shared":
            tensor = next((earlier for earlier, _ in held if earlier.equal(tensor)), tensor)
        elif kind == "strided":
            tensor = torch.stack([tensor, tensor], -1)[..., 0]
        held.append((tensor, tensor.clone()))
        return tensor

    problem = Problem(device, form)
    with saved_tensors_hooks(pack, lambda tensor: tensor):
        outputs = problem(), problem()
    for y in outputs:
        problem.check(y)
    assert held and all(tensor.equal(before) for tensor, before in held)


@each_form
@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 5, 8)])
def test_nothing_of_the_callers_is_overwritten_and_the_output_may_be(form, shape, device):
    problem = Problem(device, form, shape, hidden=8)
    grad = torch.randn(shape, device=device)
    before = [t.detach().clone() for t in (grad, *problem.tensors)]
    problem.assert_gradients(torch.autograd.grad(problem().add_(1), problem.leaves, grad), grad)
    assert all(map(torch.equal, (grad, *problem.tensors), before))


@each_form
def test_one_node_keeps_the_input_and_the_pre_activations(form, device):
    problem = Problem(device, form)
    y, saved = saved_tensors(problem)
    assert {id(node.variable) for node, _ in y.grad_fn.next_functions if node} == set(map(id, problem.tensors))
    given = {t.data_ptr() for t in problem.tensors}
    others = sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in given)
    assert others == 10 * 24 * 4 * (1 if form == "plain" else 2)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="backward cannot tell who holds the saved tensors")
@each_form
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_peak_memory_of_backward(form, is_checkpointed, device):
    """The kernels need one hidden layer beyond what was kept, and have let it go before the input's gradient."""
    problem, layer = Problem(device, form, (256, 32), 64, bias=False, out=8), 256 * 64 * 4
    kept = 1 if form == "plain" else 2
    more = 1 if uses_kernels(device) else {"plain": 2, "separate": 3}.get(form, 4)
    grad = torch.randn(256, 8, device=device)
    with Room((kept + more + 0.4) * layer) if is_checkpointed else contextlib.nullcontext():
        y = checkpoint(problem, use_reentrant=False) if is_checkpointed else problem()
        with contextlib.nullcontext() if is_checkpointed else Room((more + 0.4) * layer):
            found = torch.autograd.grad(y, problem.leaves, grad)
    problem.assert_gradients(found, grad)


@each_form
@pytest.mark.parametrize("bias", [False, True])
def test_launches(form, bias, kernel_device, launches):
    problem = Problem(kernel_device, form, bias=bias)
    problem().sum().backward()
    launches.clear()
    problem().sum().backward()
    assert launches == ["_mlp_forward", "_mlp_backward", *["_column_sums"] * bias]


@each_form
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(form, mode, device):
    problem = Problem(device, form)
    with mode():
        assert_close(y := problem(), problem.formula(), 5)
    assert not y.requires_grad


@each_form
def test_compiled(form, kernel_device):
    problem = Problem(kernel_device, form, transposed=form != "separate")
    problem.tensors[1].requires_grad_(False)
    problem.tensors[-2] = problem.tensors[-2].detach().T.contiguous().T.requires_grad_()
    torch.compiler.reset()
    problem.check(torch.compile(problem, fullgraph=True, backend="aot_eager")(*problem.tensors))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("input", lambda t: t.tolist(), TypeError, "input is of type list"),
        ("input", lambda t: t.long(), RuntimeError, "input has dtype torch.int64"),
        ("input", lambda t: t.sum(), RuntimeError, "input has no dimensions"),
        ("input", lambda t: t[..., 1:], RuntimeError, r"gate_weight has shape \(24, 8\), but input has 7 features"),
        ("gate_weight", lambda t: None, TypeError, "gate_weight is of type NoneType"),
        ("gate_weight", lambda t: t[0], RuntimeError, r"gate_weight has shape \(8,\)"),
        ("up_weight", lambda t: t[1:], RuntimeError, r"and up_weight \(23, 8\)"),
        ("up_weight", lambda t: t.half(), RuntimeError, "up_weight has dtype torch.float16"),
        ("down_weight", lambda t: t.T, RuntimeError, "the hidden layer has 24 features"),
        ("down_weight", lambda t: t.to("meta"), RuntimeError, "down_weight is on meta"),
        ("down_bias", lambda t: t[:1], RuntimeError, r"down_bias has shape \(1,\)"),
        ("down_bias", lambda t: True, TypeError, "down_bias is of type bool"),
        ("activation", lambda _: "quick_gelu", ValueError, "activation is 'quick_gelu'"),
        ("transposed", lambda _: True, RuntimeError, r"With transposed=True it needs shape \(8, out_features\)"),
    ],
)
def test_bad_input(name, change, error, message, device):
    x, gate, _, up, _, down, bias = Problem(device, "separate").tensors
    arguments = {"input": x, "gate_weight": gate, "up_weight": up, "down_weight": down, "down_bias": bias}
    gated_mlp(**arguments)
    with pytest.raises(error, match=message):
        gated_mlp(**arguments | {name: change(arguments.get(name))})


def test_odd_halves_and_unknown_activations_are_refused():
    with pytest.raises(RuntimeError, match="gate_up_weight has 5 output features"):
        joined_gated_mlp(torch.ones(3, 4), torch.ones(5, 4), torch.ones(4, 2))
    for kind in MLP, GatedMLP:
        with pytest.raises(ValueError, match="activation is 'tanh'"):
            kind(4, 8, activation="tanh")


def module_and_problem(form, device):
    module = MODULES[form](8, 24, activation="gelu", bias=True, device=device)
    problem = Problem(device, form)
    problem.tensors[1:] = module.parameters()
    return module, problem


@each_module
def test_a_module_is_fused_and_can_be_copied(form, device):
    module, problem = module_and_problem(form, device)
    names = {"plain": ["up"], "separate": ["gate", "up"], "gate_first": ["gate_up"]}[form] + ["down"]
    assert list(module.state_dict()) == [f"{name}_proj.{part}" for name in names for part in ("weight", "bias")]
    y = module(x := problem.tensors[0])
    assert y.grad_fn.name() == "MlpBackward"
    problem.check(y)
    for other in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert other(x).equal(y)


@each_module
def test_a_module_compiles_whole(form):
    module, problem = module_and_problem(form, "cpu")
    torch.compiler.reset()
    problem.check(torch.compile(module, fullgraph=True, backend="aot_eager")(problem.tensors[0]))


@each_module
@pytest.mark.parametrize("hook", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_on_the_linears_run(form, hook, is_global, device, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # which a hook sets for good
    module, problem = module_and_problem(form, device)
    for layer in module.children():
        seen, owner = [], (nn.modules.module, "register_module_") if is_global else (layer, "register_")
        with getattr(owner[0], owner[1] + hook)(lambda called, *_, seen=seen: seen.append(called)):
            problem.check(module(problem.tensors[0]))
        assert seen.count(layer) == 1
    assert module(problem.tensors[0]).grad_fn.name() == "MlpBackward"


class Doubled(nn.Module):
    """Like the wrappers of LoRA, it answers for its base layer's tensors."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return 2 * self.base(x)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Twice(nn.Module):
    def forward(self, x):
        return 2 * x


@each_module
@pytest.mark.parametrize("kind", ["wrapper", "subclass", "forward", "parametrization", "attributes"])
def test_adapters_on_the_linears_take_effect(form, kind, device):
    for place in range(3 if form == "separate" else 2):
        module, problem = module_and_problem(form, device)
        name, layer = list(module.named_children())[place]
        weight, bias = layer.weight, layer.bias
        if kind == "wrapper":
            setattr(module, name, Doubled(layer))
        elif kind == "subclass":
            layer.__class__ = DoubledLinear
        elif kind == "forward":
            layer.forward = lambda x, layer=layer: 2 * nn.Linear.forward(layer, x)
        elif kind == "parametrization":
            for part in "weight", "bias":
                nn.utils.parametrize.register_parametrization(layer, part, Twice())
        else:
            del layer.weight, layer.bias
            layer.weight, layer.bias = 2 * weight, 2 * bias
        problem.tensors[1 + 2 * place : 3 + 2 * place] = 2 * weight, 2 * bias
        assert_close(module(problem.tensors[0]), problem.formula(), 5)


@each_form
def test_in_a_cuda_graph_without_waiting_for_the_host(form, gpu):
    problem = Problem(gpu, form, (300, 64), 520, torch.bfloat16)
    grad, graph, stream = torch.randn_like(problem.tensors[0]), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(problem(), problem.leaves, grad)
        with no_host_sync():
            torch.autograd.grad(problem(), problem.leaves, grad)
    with torch.cuda.graph(graph, stream=stream):
        found = torch.autograd.grad(problem(), problem.leaves, grad)
    problem.tensors[0].detach().normal_()
    graph.replay()
    problem.assert_gradients(found, grad)


@pytest.mark.huge
@pytest.mark.parametrize(("form", "bias"), [("plain", True), ("separate", False), ("gate_first", False)])
def test_a_hidden_layer_of_over_2_to_the_31_elements(form, bias, gpu):
    """Only the last rows have a gradient, so that they alone give the right values."""
    problem = Problem(gpu, form, (64, 16), 4096, torch.bfloat16, bias)
    x, *others = problem.tensors
    y = problem(torch.cat([x.new_ones(2**19, 16), x]), *others)
    problem.check(y[-64:])
