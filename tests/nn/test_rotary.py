"""`apex.nn`'s rotary embedding against its formula in float64."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from apex.nn import RotaryEmbedding
from apex.nn.functional import rotary_embedding
from support import FLOATS, assert_close, no_host_sync, saved_tensors
from support.accesses import accesses_stay_inside

ORDERS = list(itertools.permutations(range(3)))
DIFFERENTIABLE = ("q", "k", "q_weight", "k_weight", "cos", "sin")
with_and_without_norm = pytest.mark.parametrize("weights", [False, True], ids=["plain", "norm"])


def formula(
    q, k, cos, sin, interleaved=False, heads_dim=1, norm=False, q_weight=None, k_weight=None, eps=1e-6, **options
):
    turned = cos.shape[-1]
    rotate = torch.zeros(turned, turned, dtype=cos.dtype, device=cos.device)
    for i in range(turned // 2):
        first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + turned // 2)
        rotate[second, first], rotate[first, second] = -1, 1
    cos, sin = (t.reshape(-1, q.shape[3 - heads_dim], turned).unsqueeze(heads_dim) for t in (cos, sin))

    def one(x, weight):
        if norm or q_weight is not None or k_weight is not None:
            x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
        if weight is not None:
            x = x * (1 + weight if options.get("zero_centered") else weight)
        return torch.cat((x[..., :turned] * cos + x[..., :turned] @ rotate * sin, x[..., turned:]), -1)

    return one(q, q_weight), None if k is None else one(k, k_weight)


def make(device, heads=(4, 2), width=16, turned=None, dtype=torch.float32, weights=False, batch=2, length=3):
    """The arguments as attention has them: transposed views. The tables are any numbers, with unequal halves."""

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    q, k = (None if n is None else randn(batch, length, n, width).transpose(1, 2).requires_grad_() for n in heads)
    call = {"q": q, "k": k, **{name: randn(batch, length, turned or width) for name in ("cos", "sin")}}
    if weights:
        call |= {f"{name}_weight": randn(width).requires_grad_() for name in "qk" if call[name] is not None}
    return call


def leaves(call):
    return [call[name] for name in DIFFERENTIABLE if call.get(name) is not None and call[name].requires_grad]


def both_ways(function, call, grads=None):
    """The outputs, the gradients of the leaves, and the incoming gradients. An output with None for one is unused."""
    outputs = function(**call)
    grads = grads or [None if y is None else torch.randn(y.shape, device=y.device, dtype=y.dtype) for y in outputs]
    used = [(y, grad.to(y)) for y, grad in zip(outputs, grads) if grad is not None]
    found = torch.autograd.grad([y for y, _ in used], leaves(call), [grad for _, grad in used], allow_unused=True)
    return outputs, found, grads


def in_float64(call):
    return {
        name: value.detach().cpu().double().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value
        for name, value in call.items()
    }


def check(call, grads=None, function=rotary_embedding):
    outputs, found, grads = both_ways(function, call, grads)
    wanted_outputs, wanted, _ = both_ways(formula, in_float64(call), grads)
    for got, want in zip((*outputs, *found), (*wanted_outputs, *wanted)):
        assert (got is None) == (want is None)
        if got is not None:
            assert_close(got, want)
    return outputs, found


def strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1]


def laid_out(shape, order, gaps, dtype, device):
    """Random numbers whose leading dimensions lie in `order`, with a margin by each head or steps between values."""
    order, width = (*order, len(order)), shape[-1]
    margin, step = {"none": (0, 1), "aligned": (8, 1), "odd": (1, 1), "steps": (0, 2)}[gaps]
    memory = torch.randn(*[shape[dim] for dim in order[:-1]], width * step + margin, device=device).to(dtype)
    return memory[..., margin::step].permute([order.index(dim) for dim in range(len(order))])


@st.composite
def calls(draw, device):
    def one_of(*values):
        return draw(st.sampled_from(values))

    def tensor(shape, order, dtype):
        return laid_out(shape, order, one_of("none", "none", "aligned", "odd", "steps"), dtype, device)

    batch, length, heads_dim = draw(st.integers(1, 2)), draw(st.integers(1, 5)), one_of(1, 2)
    width, dtype = one_of(64, 80, 96, 128, 256, 6, 9, 20), one_of(*FLOATS)
    turned = one_of(width // 2 * 2, 2 * draw(st.integers(1, width // 2)))
    call = {"heads_dim": heads_dim, "output_dtype": one_of(None, None, *FLOATS), "eps": one_of(1e-6, 0.0, 0.5)}
    call |= {name: draw(st.booleans()) for name in ("interleaved", "norm", "zero_centered")}
    grads, orders = [], []
    for name, heads in (("q", one_of(4, 1, 3, 7, 12)), ("k", one_of(2, 1, 5, None))):
        shape = (batch, heads, length, width) if heads_dim == 1 else (batch, length, heads, width)
        orders.append(one_of(*ORDERS))
        call[name] = heads and tensor(shape, orders[-1], one_of(dtype, dtype, *FLOATS)).requires_grad_()
        grads.append(heads and tensor(shape, one_of(*ORDERS), call["output_dtype"] or call["q"].dtype))
        if heads and one_of(False, True):
            call[f"{name}_weight"] = tensor((width,), (), one_of(*FLOATS)).requires_grad_()
    samples = one_of((), (1,), (batch,))
    is_unsqueezed = samples and one_of(False, True)
    for name in "cos", "sin":
        table = tensor((*samples, length, turned), one_of((0, 1), (1, 0)) if samples else (0,), one_of(*FLOATS))
        call[name] = table.unsqueeze(heads_dim) if is_unsqueezed else table
    return call, grads, orders


@settings(max_examples=15)
@given(data=st.data())
def test_any_shapes_strides_and_dtypes(data, device):
    torch.manual_seed(0)
    call, grads, orders = data.draw(calls(device))
    given_tensors = [tensor for tensor in (*call.values(), *grads) if torch.is_tensor(tensor)]
    before = [tensor.clone() for tensor in given_tensors]
    outputs, found = check(call, grads)
    assert all(map(torch.equal, given_tensors, before))  # a residual sum may share a gradient
    for y, dx, order in zip([y for y in outputs if y is not None], found, orders):
        assert y.dtype == (call["output_dtype"] or call["q"].dtype)
        assert y.permute(*order, 3).is_contiguous() and dx.permute(*order, 3).is_contiguous()


@pytest.mark.parametrize("dtype", FLOATS)
@with_and_without_norm
@pytest.mark.parametrize(
    ("heads", "width", "turned", "interleaved"),
    [((32, 8), 64, 64, False), ((16, 8), 128, 128, False), ((7, 1), 80, 32, False), ((5, 2), 96, 48, True)],
)
def test_the_heads_of_real_models(heads, width, turned, interleaved, weights, dtype, device):
    check(make(device, heads, width, turned, dtype, weights, batch=1) | {"interleaved": interleaved})


@with_and_without_norm
@pytest.mark.parametrize(("heads", "width"), [((13, 3), 1024), ((1, 1), 4096), ((1, 1), 4098)])
def test_more_than_one_program_holds(heads, width, weights, device):
    check(make(device, heads, width, 32, weights=weights, batch=1, length=2))


@with_and_without_norm
def test_programs_go_round_their_loops_and_repeat_exactly(weights, kernel_device):
    call = make(kernel_device, (3, 1), 256, weights=weights, length=11 if kernel_device.type == "cpu" else 4099)
    grads = [torch.randn_like(call[name]) for name in "qk"]
    assert all(map(torch.equal, check(call, grads)[1], both_ways(rotary_embedding, call, grads)[1]))


@with_and_without_norm
def test_slices_of_a_joined_projection_are_read_in_place(weights, kernel_device, launches):
    call, joined = make(kernel_device, weights=weights), torch.randn(2, 3, 8, 16, device=kernel_device)
    call["q"], call["k"], _ = (x.transpose(1, 2).requires_grad_() for x in joined.split([4, 2, 2], 2))
    grads = [torch.randn_like(call["q"]).contiguous(), torch.ones((), device=kernel_device).expand(2, 2, 3, 16)]
    check(call, grads)
    launches.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outputs, found, _ = both_ways(rotary_embedding, call, grads)
    assert launches == ["_rotary", *(["_rotary_norm_backward", "_column_sums"] if weights else ["_rotary"])]
    assert "aten::clone" not in {event.name for event in profile.events()}
    assert all(x.transpose(1, 2).is_contiguous() for x in (*outputs, *found[:2]))


def test_broadcast_inputs(device):
    call = make(device)
    call["k"] = call["k"].detach()[:1, :1].expand(2, 2, 3, 16).requires_grad_()
    call["cos"], call["sin"] = call["cos"][:1].expand(2, 3, 16), call["sin"][..., :1].expand(2, 3, 16)
    assert check(call)[0][1].is_contiguous()


@pytest.mark.parametrize("interleaved", [False, True])
@with_and_without_norm
def test_no_access_leaves_its_tensor(weights, interleaved, kernel_device):
    with accesses_stay_inside(kernel_device) as loaded:
        check(make(kernel_device, (7, 3), 21, 6, weights=weights) | {"interleaved": interleaved})
    assert loaded


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rest_passes_through_whatever_it_holds(interleaved, device):
    call = make(device, turned=4)
    call["q"].detach()[..., 4::3] = torch.inf
    q, _ = rotary_embedding(**call, interleaved=interleaved)
    assert torch.equal(q[..., 4:], call["q"][..., 4:]) and q[..., :4].isfinite().all()


def test_the_norm_is_in_float32_even_under_autocast(device):
    call = make(device, dtype=torch.float16, weights=True)
    call["q"].detach().mul_(1000)  # its squares overflow in float16
    with torch.autocast(device.type, torch.bfloat16):
        assert check(call)[0][0].dtype == torch.float16


@with_and_without_norm
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("trained", [False, True], ids=["fixed", "trained"])
def test_float32_tables_and_weights_under_autocast(trained, autocast, weights, device):
    call = make(device, turned=8, weights=weights) | {"interleaved": weights}
    call |= {name: call[name].detach().bfloat16().requires_grad_() for name in "qk"}
    call |= {name: call[name][:1].clone().requires_grad_(trained) for name in ("cos", "sin")}
    with torch.autocast(device.type, autocast):
        assert [y.dtype for y in check(call)[0]] == [torch.bfloat16] * 2


@with_and_without_norm
def test_one_node_keeps_only_what_it_was_given(weights, device):
    call = make(device, dtype=torch.bfloat16, weights=weights)
    (q, k), saved = saved_tensors(lambda: rotary_embedding(**call))
    assert list(map(id, saved)) == [id(call[name]) for name in (DIFFERENTIABLE if weights else ("cos", "sin"))]
    assert q.grad_fn is k.grad_fn
    assert [id(node.variable) for node, _ in q.grad_fn.next_functions if node] == list(map(id, leaves(call)))


@with_and_without_norm
@pytest.mark.parametrize("used", [0, 1])
def test_an_output_that_is_not_used(used, weights, device):
    call = make(device, weights=weights)
    call["k"] = call["k"].detach().half().contiguous().requires_grad_()
    _, found = check(call, [torch.randn_like(call["qk"[i]]).float() if i == used else None for i in range(2)])
    assert strides(found[used]) == strides(call["qk"[used]])


@pytest.mark.parametrize(
    "trained", [["q"], ["k"], ["q", "k"], ["k_weight"], ["q_weight", "k"], ["cos"], DIFFERENTIABLE]
)
def test_some_inputs_are_frozen_and_tables_may_be_trained(trained, device, launches):
    call = make(device, turned=8, weights=True)
    check(call)  # what is remembered of this call must not serve the next
    launches.clear()
    call = {name: x.detach().requires_grad_(name in trained) for name, x in call.items()}
    outputs = rotary_embedding(**call)
    grads, exact = [torch.randn_like(y) for y in outputs], in_float64(call)
    total = sum((y * grad.cpu()).sum() for y, grad in zip(formula(**exact), grads))
    for got, want in zip(torch.autograd.grad(outputs, leaves(call), grads), torch.autograd.grad(total, leaves(exact))):
        assert_close(got, want)
    assert "_column_sums" not in launches or any("weight" in name for name in trained)


@with_and_without_norm
def test_second_derivatives(weights, device):
    def curvature(function, call):
        loss = sum(y.sin().sum() for y in function(**call))
        slopes = torch.autograd.grad(loss, leaves(call), create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves(call))

    call = make(device, turned=12, weights=weights)
    for got, want in zip(curvature(rotary_embedding, call), curvature(formula, in_float64(call))):
        assert_close(got, want, roundings=3)  # a forward pass, and two backward


def test_float64(device):
    check(make(device, dtype=torch.float64, weights=True))
    assert rotary_embedding(**make(device), output_dtype=torch.float64)[1].dtype == torch.float64


@with_and_without_norm
def test_outputs_may_be_changed_in_place_and_recomputed(weights, device):
    def undone(**call):
        return [y.mul_(2) / 2 for y in checkpoint(rotary_embedding, **call, use_reentrant=False)]

    check(make(device, weights=weights), function=undone)


def test_without_gradients_and_under_vmap(device):
    call = make(device, weights=True)
    wanted = formula(**in_float64(call))
    with torch.inference_mode():
        found = rotary_embedding(**call)
    mapped = torch.vmap(lambda q: rotary_embedding(**call | {"q": q})[0])(call["q"][None])[0]
    for got, want in zip((*found, mapped), (*wanted, wanted[0])):
        assert_close(got, want)


@pytest.mark.parametrize(("heads", "weights"), [((4, 2), False), ((4, None), False), ((4, None), True)])
def test_compiled(heads, weights, kernel_device, launches):
    torch.compiler.reset()
    backend = "inductor" if kernel_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(rotary_embedding, fullgraph=True, backend=backend)
    outputs, _ = check(make(kernel_device, heads, weights=weights), function=compiled)
    assert type(outputs) is tuple and outputs[0].transpose(1, 2).is_contiguous()
    assert sum("rotary" in name for name in launches) == 2


@with_and_without_norm
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"length": 0}, {"heads": (4, 0)}, {"heads": (0, 2)}])
def test_empty_inputs(sizes, weights, device):
    call = make(device, weights=weights, **sizes)
    outputs, found, _ = both_ways(rotary_embedding, call)
    assert [x.shape for x in (*outputs, *found)] == [x.shape for x in (call["q"], call["k"], *leaves(call))]
    assert all(x.isfinite().all() for x in found)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q[0], r"q has shape \(4, 3, 16\)"),
        ("q", lambda q: q.long(), "q has dtype torch.int64"),
        ("q", lambda q: None, "q is of type NoneType"),
        ("q", lambda q: q.to_sparse(), "q is nested or sparse"),
        ("k", lambda k: k[:1], "k has shape"),
        ("k", lambda k: k[:, :, :2], "k has shape"),
        ("k", lambda k: k[..., :8], "k has shape"),
        ("k", lambda k: k.to("meta"), "k is on meta"),
        ("k", lambda k: None, "k_weight is given, but k is None"),
        ("cos", lambda cos: cos[:, :1], r"cos has shape \(2, 1, 16\)"),
        ("cos", lambda cos: cos.repeat(2, 1, 1), "cos has shape"),
        ("cos", lambda cos: cos[:, :, None], "cos has shape"),
        ("cos", lambda cos: cos[0, 0], "cos has shape"),
        ("cos", lambda cos: cos.cfloat(), "cos has dtype torch.complex64"),
        ("sin", lambda sin: sin[..., :8], "sin has shape"),
        ("sin", lambda sin: sin.to("meta"), "sin is on meta"),
        ("cos sin", lambda table: table[..., :7], "cos has 7 features"),
        ("cos sin", lambda table: table[..., :0], "cos has 0 features"),
        ("cos sin", lambda table: table.repeat(1, 1, 2), "cos has 32 features"),
        ("q_weight", lambda weight: weight[:8], r"q_weight has shape \(8,\)"),
        ("k_weight", lambda weight: weight.expand(2, 16), "k_weight has shape"),
        ("heads_dim", lambda _: 0, "heads_dim is 0"),
        ("heads_dim", lambda _: 2, "only at heads_dim=2"),
        ("eps", lambda _: -1.0, "eps is -1.0"),
        ("eps", lambda _: None, "eps is None"),
        ("output_dtype", lambda _: torch.int32, "output_dtype is torch.int32"),
    ],
)
def test_bad_input_is_named(name, spoil, message, kernel_device, launches):
    call = make(kernel_device, weights=True)
    with pytest.raises((TypeError, ValueError), match=message):
        rotary_embedding(**call | {each: spoil(call.get(each)) for each in name.split()})
    assert not any("rotary" in kernel for kernel in launches)


def exact_tables(positions, turned, base, interleaved):
    pair = torch.arange(turned) // 2 if interleaved else torch.arange(turned) % (turned // 2)
    angles = positions.cpu().double()[..., None] * base ** (-2 * pair.double() / turned)
    return {"cos": angles.cos(), "sin": angles.sin()}


@pytest.mark.parametrize("heads_dim", [1, 2])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_module(interleaved, heads_dim, device):
    options = {"interleaved": interleaved, "heads_dim": heads_dim, "norm": True, "eps": 0.1, "zero_centered": True}
    layer, call = RotaryEmbedding(16, 500.0, rotary_dim=8, device=device, **options), make(device, weights=True)
    assert not layer.q_weight.any() and not layer.k_weight.any()
    weights = {name: call[name] for name in ("q_weight", "k_weight")}
    layer.load_state_dict(weights)
    q, k = (call[name].transpose(1, heads_dim) for name in "qk")
    for positions in None, torch.tensor([[4, 0, 9], [1, 2, 3]], device=device), torch.tensor([7, 8, 9], device=device):
        tables = exact_tables(torch.arange(3) if positions is None else positions, 8, 500.0, interleaved)
        wanted = formula(**in_float64({"q": q, "k": k, **weights}), **tables, **options)
        for got, want in zip((*layer(q, k, positions), layer(q, None, positions)[0]), (*wanted, wanted[0])):
            assert_close(got, want)
    layer(q, k)[1].sum().backward()
    assert layer.k_weight.grad.any() and layer.q_weight.grad is None


def test_the_modules_tables_survive_casts_copies_and_the_meta_device():
    positions, layer = torch.tensor([0, 257, 100_001]), RotaryEmbedding(64, norm=True)
    wanted = layer.tables(positions)
    with torch.device("meta"):
        empty = RotaryEmbedding(64)
    for other in copy.deepcopy(layer).bfloat16(), pickle.loads(pickle.dumps(layer)), empty.to_empty(device="cpu"):
        with torch.autocast("cpu", torch.bfloat16):
            found = other.tables(positions)
        assert found[0].dtype == torch.float32 and all(map(torch.equal, found, wanted))
    layer.base = 500.0
    assert_close(layer.tables(torch.arange(3))[1], exact_tables(torch.arange(3), 64, 500.0, False)["sin"])
    assert layer.q_weight.eq(1).all() and not empty.state_dict()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda q: RotaryEmbedding(15), "rotary_dim is 15"),
        (lambda q: RotaryEmbedding(16, rotary_dim=18), "rotary_dim is 18"),
        (lambda q: RotaryEmbedding(16, 0), "base is 0"),
        (lambda q: RotaryEmbedding(8)(q, None), "head_dim is 8"),
        (lambda q: RotaryEmbedding(16)(q[0], None), "q has shape"),
        (lambda q: RotaryEmbedding(16)(q, None, torch.arange(4)), r"position_ids has shape \(4,\)"),
        (lambda q: RotaryEmbedding(16)(q, None, torch.arange(3, device="meta")), "position_ids is on meta"),
    ],
)
def test_bad_use_of_the_module_is_named(use, message):
    with pytest.raises(ValueError, match=message):
        use(torch.randn(2, 4, 3, 16))


@with_and_without_norm
def test_no_host_sync_and_cuda_graphs(weights, gpu):
    call, layer = make(gpu, (8, 2), 64, weights=weights, length=33), RotaryEmbedding(64, norm=weights, device=gpu)
    grads, stream = [torch.randn_like(call[name]) for name in "qk"], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_ways(rotary_embedding, call, grads)
        layer(call["q"], call["k"])
        with no_host_sync():
            both_ways(rotary_embedding, call, grads)
            layer(call["q"], call["k"])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs, found, _ = both_ways(rotary_embedding, call, grads)
    for tensor in (*call.values(), *grads):
        tensor.detach().normal_()
    graph.replay()
    wanted_outputs, wanted, _ = both_ways(formula, in_float64(call), grads)
    for got, want in zip((*outputs, *found), (*wanted_outputs, *wanted)):
        assert_close(got, want)


def test_tensors_on_another_gpu_than_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for _ in range(2):  # the second call is replayed
        check(make(torch.device("cuda", 1), weights=True))


@pytest.mark.huge
@with_and_without_norm
def test_over_two_to_the_31_elements(weights, gpu):
    call = make(gpu, (32, 8), 128, dtype=torch.bfloat16, weights=weights, batch=2, length=2**18 + 3)
    assert call["q"].numel() > 2**31
    grads = [torch.zeros(call[name].shape, device=gpu, dtype=torch.bfloat16) for name in "qk"]
    for grad in grads:
        grad[-1:, :, -5:].normal_()  # so the last tokens alone make the weights' gradients
    outputs, found, _ = both_ways(rotary_embedding, call, grads)

    def end(x):
        return x if x.dim() == 1 else x[-1:, ..., -5:, :]

    exact = in_float64({name: end(x) for name, x in call.items()})
    wanted_outputs, wanted, _ = both_ways(formula, exact, list(map(end, grads)))
    for got, want in zip((*outputs, *found), (*wanted_outputs, *wanted)):
        assert_close(end(got), want)
