"""A block that keeps getting the same shapes becomes one autograd node, and nothing else changes."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import compiled_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import apex
from apex._optimize import playback, program
from apex._runtime import one_node
from apex._runtime.one_node import LEAST_NODES, OneNode
from apex._runtime.tape import Unrepeatable
from support.optimize import WIDTH, Decoder, Gated, Norm, assert_same, outcome, pair, tokens
from support.ranks import on_ranks, the_device

PLAIN_CALLS = 3


@pytest.fixture(autouse=True)
def every_call_is_large(monkeypatch):
    monkeypatch.setattr(program, "_remembered", {})
    monkeypatch.setattr(program, "SMALL", {})
    monkeypatch.setattr(playback, "PLAIN_CALLS", PLAIN_CALLS)
    monkeypatch.setattr(one_node, "LEAST_NODES", 0)
    monkeypatch.setattr(program, "LEAST_NODES", 0)


class Layer(nn.Module):
    """It uses its second argument twice, and gives it back."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.mlp, self.k, self.v = Norm(), Gated(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Dropout(dropout)

    def forward(self, x, memory):
        x = x + self.drop(self.mlp(self.norm(x)))
        return (x * self.k(memory) + self.v(memory)).tanh(), memory, None


def is_one_node(result):
    return type(result.grad_fn).__name__ == "BlockBackward"


def warmed(layer, *arguments):
    ours = apex.optimize(copy.deepcopy(layer))
    for _ in range(PLAIN_CALLS):
        assert not is_one_node(ours(*arguments)[0])
    return ours


def example(device="cpu"):
    torch.manual_seed(0)
    layer, arguments = Layer().to(device), [torch.randn(2, 5, WIDTH, device=device, requires_grad=True) for _ in "xm"]
    ours = warmed(layer, *arguments)
    assert is_one_node(ours(*arguments)[0])
    return ours, layer, arguments


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_every_step_gives_the_same_bits(device):
    check_every_step(device, None)


def test_so_it_does_where_autocast_has_float32_tables_to_cast(kernel_device):
    check_every_step(kernel_device, "bf16")


def check_every_step(device, precision):
    model, batch, nodes = Decoder().to(device), tokens(device=device), []
    model, _ = apex.optimize(model, torch.optim.AdamW(model.parameters()), precision=precision)
    model.blocks[1].register_forward_hook(lambda _, __, result: nodes.append(is_one_node(result)))
    first, *others = [outcome(model, lambda model: model(batch)) for _ in range(5)]
    assert nodes == [False] + [True] * 4
    assert_equal(others, [first] * len(others))


def test_an_argument_that_several_layers_share_gets_the_same_bits(device):
    layers = apex.optimize(nn.ModuleList([Layer(), Layer(), Layer()]).to(device))
    x, memory = torch.randn(2, 2, 5, WIDTH, device=device, requires_grad=True).clone().unbind()
    found = []
    for _ in range(PLAIN_CALLS + 1):
        y, shared = x.clone(), memory.clone()
        for layer in layers:
            y, given_back, nothing = layer(y, shared)
            assert given_back is shared and nothing is None
        found.append(torch.autograd.grad(y.sum(), (shared, *layers.parameters())))
    assert is_one_node(y)
    assert_equal(found[-1], found[0])


def test_recording_leaves_gradients_hooks_and_the_generator_alone(device):
    arguments, calls = [torch.randn(2, 5, WIDTH, device=device, requires_grad=True) for _ in "xm"], []
    ours = warmed(Layer().to(device), *arguments)
    for tensor in *arguments, *ours.parameters():
        tensor.register_hook(calls.append)
    torch.manual_seed(0)
    result, drawn = ours(*arguments)[0], torch.rand(3, device=device)
    torch.manual_seed(0)
    assert is_one_node(result) and drawn.equal(torch.rand(3, device=device))
    assert not calls and all(p.grad is None for p in ours.parameters())


def test_a_retained_graph_gives_the_same_gradients_again(device):
    ours, _, arguments = example(device)
    loss, wanted = ours(*arguments)[0].square().sum(), (*arguments, *ours.parameters())
    first, second = (torch.autograd.grad(loss, wanted, retain_graph=retains) for retains in (True, False))
    assert_equal(first, second)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_second_derivative(device):
    ours, plain, (x, memory) = example(device)

    def penalty(model):
        derived = x * 2
        derived.register_hook(lambda grad: grad * 3)
        result = model(derived, derived.sin() + memory)[0]
        assert is_one_node(result) == (model is ours)
        return torch.autograd.grad(result.sum(), x, create_graph=True)[0]

    assert_same(ours, plain, penalty)


def test_a_second_derivative_refuses_an_argument_that_has_changed():
    layer, x, memory = (
        Layer().requires_grad_(False),
        torch.randn(2, 5, WIDTH, requires_grad=True),
        torch.ones(2, 5, WIDTH),
    )
    ours = warmed(layer, x, memory)
    result = ours(x, memory)[0].sum()
    memory += 1
    torch.autograd.grad(result, x, retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(result, x, create_graph=True)


def test_batched_and_oddly_laid_out_gradients(device):
    ours, plain, arguments = example(device)
    grads = torch.randn(WIDTH, 5, 2, 3, device=device).permute(3, 2, 1, 0)
    for grad, is_batched in (grads, True), (grads[1], False), (grads.new_ones(()).expand(2, 5, WIDTH), False):
        got, want = [
            torch.autograd.grad(model(*arguments)[0], arguments, grad, is_grads_batched=is_batched)
            for model in (ours, plain)
        ]
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_a_change_to_what_backward_reads_raises(device):
    ours, _, arguments = example(device)
    for changed in "weight", "result":
        result = ours(*arguments)[0]
        (ours.k.weight if changed == "weight" else result).detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_a_weight_that_is_laid_out_anew_before_backward(device):
    ours, plain, arguments = example(device)

    def run(model):
        result = model(*arguments)[0]
        model.mlp.a.weight.data = model.mlp.a.weight.data.t().contiguous().t()
        return result

    assert_same(ours, plain, run)


def test_other_shapes_strides_and_frozen_weights_get_recordings_of_their_own(device):
    ours, plain, (x, memory) = example(device)
    cases = [(x[:, :3], memory[:, :3]), (x.mT.contiguous().mT, memory), (x, x), (x, memory.detach()), (x, memory)]
    for arguments in cases:
        for _ in range(PLAIN_CALLS + 1):
            assert_same(ours, plain, lambda model, arguments=arguments: model(*arguments)[0])
        for model in ours, plain:
            model.mlp.a.requires_grad_(not model.mlp.a.weight.requires_grad)


def test_backward_frees_the_arguments(device):
    ours, _, (x, memory) = example(device)
    result, held = ours(given := x * 2, memory)[0].sum(), weakref.ref(given)
    del given
    gc.collect()
    result.backward()
    assert held() is None


class Watching(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "context",
    [
        torch.autograd.graph.save_on_cpu,
        Watching,
        lambda: FlopCounterMode(display=False),
        torch.profiler.profile,
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: torch.autocast("cpu"),
        lambda: sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]),
    ],
)
def test_whoever_watches_gets_the_program_itself(context):
    ours, _, arguments = example()
    with context():
        assert not any(is_one_node(ours(*arguments)[0]) for _ in range(PLAIN_CALLS + 2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    (ours, plain), x = pair(Layer().to(device)), torch.randn(2, 5, WIDTH, device=device, requires_grad=True)
    for _ in range(PLAIN_CALLS + 2):
        assert_same(ours, plain, lambda model: checkpoint(model, x, x * 2, use_reentrant=reentrant)[0])


class DropsAttention(Layer):
    def forward(self, x, memory):
        return (F.scaled_dot_product_attention(self.mlp(x), self.k(memory), self.v(memory), None, 0.5) * x,)


class DropsBeforeNorm(Layer):
    def forward(self, x, memory):
        return (self.v(self.k(self.norm(x + self.drop(self.mlp(memory))))) * x,)


class GivesTwo(Layer):
    def forward(self, x, memory):
        return self.mlp(self.norm(x)), self.v(self.k(memory))


class OnlyAdds(Layer):
    def forward(self, x, memory):
        return (self.k(self.mlp(self.norm(x))) + memory,)


@pytest.mark.parametrize("kind", [GivesTwo, OnlyAdds])
def test_what_has_two_results_or_frees_an_argument_keeps_its_nodes(device, kind):
    arguments = [torch.randn(2, 5, WIDTH, device=device, requires_grad=True) for _ in "xm"]
    ours = warmed(kind().to(device), *arguments)
    assert apex.explain(ours).fused["mlp"] and not is_one_node(ours(*arguments)[0])


def test_so_does_a_block_with_large_weights(monkeypatch):
    layer, arguments = Layer(), [torch.randn(2, 5, WIDTH, requires_grad=True) for _ in "xm"]
    monkeypatch.setattr(playback, "MOST_BYTES", sum(weight.nbytes for weight in layer.parameters()) - 1)
    assert not is_one_node(warmed(layer, *arguments)(*arguments)[0])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_and_one_whose_nodes_are_nearly_all_pytorchs(kernel_device, monkeypatch, backend):
    monkeypatch.setenv("APEX_BACKEND", backend)
    monkeypatch.setattr(one_node, "LEAST_NODES", LEAST_NODES)
    arguments = [torch.randn(2, 5, WIDTH, device=kernel_device, requires_grad=True) for _ in "xm"]
    ours = warmed(Layer().to(kernel_device), *arguments)
    assert is_one_node(ours(*arguments)[0]) == (backend == "triton")


def test_and_one_that_has_been_differentiated_twice():
    ours, _, arguments = example()
    torch.autograd.grad(ours(*arguments)[0].sum(), arguments, create_graph=True)
    assert not is_one_node(ours(*arguments)[0])


def plainly(y, arguments):
    return torch.autograd.grad(y.square().sum(), arguments)


def differentiably(y, arguments):
    return torch.autograd.grad(y.square().sum(), arguments, create_graph=True)


def in_a_batch(y, arguments):
    return torch.autograd.grad(y, arguments, torch.stack([y, y.cos()]).detach(), is_grads_batched=True)


def compiled(y, arguments):
    with compiled_autograd._enable(torch.compile(backend="eager")):
        return plainly(y, arguments)


@pytest.mark.parametrize(
    "kind, dtype, backward",
    [
        *itertools.product([Layer, DropsBeforeNorm], [torch.float32], [plainly, differentiably, in_a_batch]),
        *itertools.product([DropsBeforeNorm, DropsAttention], [torch.bfloat16], [plainly]),
        (DropsAttention, torch.float32, plainly),
        (Layer, torch.float32, compiled),
    ],
)
def test_dropout_draws_what_the_program_draws(device, kind, dtype, backward):
    ours = apex.optimize(kind(0.5).to(device, dtype))
    arguments = [torch.randn(2, 4, 16, WIDTH, device=device, dtype=dtype, requires_grad=True) for _ in "xm"]

    def step(seed):
        torch.manual_seed(seed)
        y, between = ours(*arguments)[0], torch.rand(3, device=device)
        return is_one_node(y), (y, between, backward(y, arguments), torch.rand(3, device=device))

    first = [step(seed) for seed in range(PLAIN_CALLS)]
    ours(*arguments)  # which records with other numbers
    played, found = step(0)
    assert played and not first[0][0] and not found[0].equal(first[1][1][0])
    (assert_equal if backward is plainly else torch.testing.assert_close)(found, first[0][1])


def test_masks_that_cannot_be_drawn_again_are_refused():
    arguments = [torch.randn(2, 4, 16, WIDTH, requires_grad=True) for _ in "xm"]
    y = warmed(DropsAttention(), *arguments)(*arguments)[0]
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(RuntimeError, match="needs its dropout masks again"):
        differentiably(y, arguments)


def test_the_choice_of_attention_is_followed(gpu):
    ours, batch = apex.optimize(Decoder().to(gpu, torch.bfloat16)), tokens(device=gpu)
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
    for first_choice in range(4):
        with sdpa_kernel(kernels[first_choice:] + kernels[:first_choice], set_priority=True):
            first, *_, last = [outcome(ours, lambda model: model(batch)) for _ in range(PLAIN_CALLS + 1)]
        assert_equal(last, first)


class Branch(Layer):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return self.v(self.k(self.mlp(self.norm(x))).tanh())


class TwoTasks(nn.ModuleList):
    def forward(self, x):
        return [task(x) for task in self]


def has_an_unused_task_a_gradient(rank):
    playback.PLAIN_CALLS, program.SMALL, one_node.LEAST_NODES = PLAIN_CALLS, {}, 0
    tasks = TwoTasks([Branch(), Branch()]).to(the_device())
    model = DistributedDataParallel(apex.optimize(tasks), find_unused_parameters=True)
    nodes = []
    model.module[1].register_forward_hook(lambda _, __, result: nodes.append(is_one_node(result)))
    for _ in range(PLAIN_CALLS):
        model(torch.randn(4, WIDTH, device=the_device(), requires_grad=True))[0].sum().backward()
    return nodes[-1], model.module[1].v.weight.grad is not None


def test_a_result_that_the_loss_does_not_use_gives_no_gradients_under_ddp():
    assert on_ranks(2, has_an_unused_task_a_gradient) == [(True, False)] * 2


def assert_steady(model, step, is_played=True):
    model, x, nodes = apex.optimize(model), torch.randn(4, 9, WIDTH, requires_grad=True), []
    model.register_forward_hook(lambda _, __, result: nodes.append(is_one_node(result)))
    first, *_, last = [step(model, x) for _ in range(PLAIN_CALLS + 2)]
    assert nodes[-1] == is_played
    assert_equal(last, first)


def test_an_argument_that_is_also_used_outside_gets_the_same_bits():
    assert_steady(Branch(), lambda model, x: plainly(x + model(x), x))


def test_the_hook_of_a_weight_that_only_gives_its_dtype_is_not_called():
    class Casts(Branch):
        def forward(self, x):
            return Branch.forward(self, x).type_as(self.scale)

    model, calls = Casts(), []
    model.scale.register_hook(calls.append)
    assert_steady(model, lambda model, x: model(x).sum().backward() or len(calls), is_played=False)


def test_a_second_derivative_takes_the_attention_that_forward_took():
    class Attends(Branch):
        def forward(self, x):
            q = self.k(self.mlp(self.norm(x))).unflatten(-1, (4, -1)).transpose(1, 2)
            return self.v(F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)) * x

    def step(model, x):
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]):
            y = model(x)
        return plainly(differentiably(y, x)[0], model.k.weight)

    assert_steady(Attends(), step, is_played=False)


class Offset(Branch):
    def forward(self, x, offset):
        return Branch.forward(self, x + offset) * x


def test_an_argument_that_takes_up_the_result_does_not_leak():
    def step(model, x):
        held = weakref.ref(state := torch.zeros(x.shape))
        state += model(x, state)
        del state
        gc.collect()
        return held() is None

    assert_steady(Offset(), step)


def test_lazy_zeros_after_a_change_to_an_argument_that_backward_does_not_read():
    def step(model, x):
        y = model(x, offset := torch.zeros(x.shape))
        offset += 1
        return torch.autograd.grad(y.sgn().sum(), x)

    assert_steady(Offset(), step)


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * OUTSIDE,
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0] * 2,
        lambda x: (x * 2).unsqueeze_(0),
        lambda x: x * (x * 2).view(torch.int32),
        lambda x: x[1:],
        lambda x: x.detach() * 2,
    ],
)
def test_steps_that_might_not_do_the_same_again_are_refused(function):
    with pytest.raises(Unrepeatable):
        OneNode(lambda given: function(*given), [torch.randn(4, requires_grad=True)])


def test_views_are_cut_from_wherever_an_argument_lies():
    def function(given):
        first, second = given[0].chunk(2, 1)
        return torch.cat([second.exp(), first[:, 1:].t().t().sin()], 1).mul_(3).t()[1:]

    whole = torch.randn(3, 4, 8, requires_grad=True)
    node = OneNode(function, [whole[0]])
    got, want = node([whole[2]]), function([whole[2]])
    assert_equal(*[(y, *torch.autograd.grad(y.square().sum(), whole)) for y in (got, want)])
