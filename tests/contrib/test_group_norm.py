import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.group_norm import GroupNorm
from apex.contrib.group_norm.group_norm import cuda_group_norm_nhwc_one_pass as group_norm
from apex.contrib.group_norm.group_norm import torch_group_norm
from support import FLOATS, assert_close, no_host_sync, saved_tensors


def formula(x, groups, weight, bias, eps, act):
    grouped = x.reshape(x.shape[0], groups, -1)
    centred = grouped - grouped.mean(2, keepdim=True)
    z = (centred / (centred.square().mean(2, keepdim=True) + eps).sqrt()).reshape(x.shape).movedim(1, -1)
    z = z if weight is None else z * weight
    z = z if bias is None else z + bias
    return (z * z.sigmoid() if act else z).movedim(-1, 1)


def arranged(x, layout):
    if layout == "last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "offset":
        return torch.cat([x.new_zeros(1), x.movedim(1, -1).flatten()])[1:].view(x.movedim(1, -1).shape).movedim(-1, 1)
    return torch.stack([x, x], -1)[..., 0] if layout == "sliced" else x


def differentiate(function, x, groups, weight, bias, eps, act, dy):
    x, weight, bias = (None if t is None else t.detach().requires_grad_() for t in (x, weight, bias))
    y = function(x, groups, weight, bias, eps, act)
    return y, *torch.autograd.grad(y, [t for t in (x, weight, bias) if t is not None], dy)


def check(x, groups, weight, bias, act="silu", dy=None, eps=1e-5, roundings=1):
    dy = torch.randn_like(x) if dy is None else dy
    arguments = (x, groups, weight, bias, eps, act, dy)
    before = x.clone(), dy.clone()
    got = differentiate(group_norm, *arguments)
    want = differentiate(formula, *(a.double() if torch.is_tensor(a) else a for a in arguments))
    for ours, exact, owner in zip(got, want, [t for t in (x, x, weight, bias) if t is not None], strict=True):
        assert ours.dtype == owner.dtype
        assert_close(ours, exact, roundings)
    assert torch.equal(x, before[0]) and torch.equal(dy, before[1])
    return got


def parameters(channels, device, dtype=torch.float32):
    return torch.randn(2, channels).to(device, dtype).unbind()


LAYOUTS = st.sampled_from(["first", "last", "offset", "sliced"])


@given(
    samples=st.integers(1, 2),
    groups=st.integers(1, 3),
    span=st.sampled_from([1, 3, 8]),
    positions=st.sampled_from([(7,), (3, 8), (2, 3, 5)]),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    present=st.tuples(st.booleans(), st.booleans()),
    act=st.sampled_from([None, "silu"]),
)
def test_matches_the_formula(device, samples, groups, span, positions, layouts, dtypes, present, act):
    torch.manual_seed(0)
    shape = (samples, groups * span, *positions)
    x, dy = (arranged((torch.randn(shape) + 1).to(device, dtypes[0]), layout) for layout in layouts)
    weight, bias = (p if keep else None for p, keep in zip(parameters(shape[1], device, dtypes[1]), present))
    check(x, groups, weight, bias, act, dy)


@pytest.mark.parametrize(
    ("shape", "groups", "layout"),
    [
        ((3, 20), 2, "first"),
        ((2, 80, 15, 20), 8, "last"),
        ((2, 72, 17, 19), 24, "last"),
        ((1, 130, 23, 23), 1, "last"),
        ((2, 4, 184, 184), 2, "first"),
        ((1, 600, 11, 11), 1, "first"),
    ],
)
def test_every_way_of_dividing_the_work(device, shape, groups, layout):
    y, dx, *_ = check(arranged(torch.randn(shape, device=device), layout), groups, *parameters(shape[1], device))
    for result in (y, dx):
        assert (result.movedim(1, -1) if layout == "last" else result).is_contiguous()


@pytest.mark.parametrize("groups", [2, 8], ids=["whole", "split"])
class TestBothPlans:
    @pytest.fixture
    def x(self, device):
        return arranged(torch.randn(2, 8, 6, 7, device=device), "last")

    def test_a_mean_that_dwarfs_the_spread(self, x, groups):
        # float32 holds a mean of 1000 to 3e-5, and PyTorch's backward takes differences of terms that large.
        check(x + 1000, groups, *parameters(8, x.device), roundings=200)

    def test_a_constant_group_keeps_eps(self, x, groups):
        check(torch.zeros_like(x), groups, *parameters(8, x.device), eps=1e-2)

    def test_squares_beyond_the_half_range_and_zero_weights(self, x, groups):
        check((x * 5000).half(), groups, torch.arange(8.0, device=x.device) * 20, None)

    def test_an_expanded_gradient(self, x, groups):
        check(x, groups, *parameters(8, x.device), dy=x.new_ones(()).expand_as(x))

    @pytest.mark.parametrize("which", range(3))
    def test_one_gradient_alone_and_twice(self, x, groups, which):
        tensors = [x, *(p.clone() for p in parameters(8, x.device))]
        want = check(x, groups, *tensors[1:], dy=x)[1 + which]
        tensors[which].requires_grad_()
        y = group_norm(x, groups, *tensors[1:], 1e-5, "silu")
        first, second = (torch.autograd.grad(y, tensors[which], x.detach(), retain_graph=True)[0] for _ in range(2))
        assert_close(first, want)
        assert torch.equal(first, second)

    def test_saved_tensors_may_come_back_contiguous(self, x, groups):
        arguments = (x, groups, *parameters(8, x.device), 1e-5, "silu", torch.randn(x.shape, device=x.device))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
            got = differentiate(group_norm, *arguments)
        assert_close(got[1], differentiate(group_norm, *arguments)[1])


def test_float64_and_second_derivatives(device):
    x, (weight, bias) = arranged(torch.randn(2, 6, 3, 3, device=device), "last"), parameters(6, device)
    check(x.double(), 2, weight.double(), bias.double())

    def second(function, *tensors):
        x, weight, bias = tensors = [t.detach().requires_grad_() for t in tensors]
        (dx,) = torch.autograd.grad(function(x, 2, weight, bias, 1e-5, "silu").square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), tensors)

    exact = second(formula, x.double(), weight.double(), bias.double())
    for got, want in zip(second(torch_group_norm, x, weight, bias), exact):
        assert_close(got, want, 4)


@pytest.mark.parametrize("shape", [(0, 6, 3, 3), (2, 6, 0, 3)])
def test_empty_input_gives_zero_parameter_gradients(device, shape):
    norm, x = GroupNorm(2, 6, device=device, act="silu"), torch.empty(shape, device=device, requires_grad=True)
    norm(x).sum().backward()
    assert x.grad.shape == shape
    assert norm.weight.grad.tolist() == norm.bias.grad.tolist() == [0] * 6


@pytest.mark.parametrize("dtype", FLOATS)
def test_autocast_casts_nothing(device, dtype):
    with torch.autocast(device.type, torch.bfloat16):
        check(torch.randn(2, 6, 5).to(device, dtype), 2, *parameters(6, device))


@pytest.mark.parametrize(("groups", "count"), [(2, 3), (8, 6)])
def test_launches_and_saved_tensors(kernel_device, launches, groups, count):
    norm = GroupNorm(groups, 8, device=kernel_device, act="swish")
    x = arranged(torch.randn(2, 8, 6, 6, device=kernel_device), "last").requires_grad_()
    y, saved = saved_tensors(lambda: norm(x))
    y.backward(y.detach())
    assert [t.data_ptr() for t in saved if t.numel() >= x.numel()] == [x.data_ptr()]
    assert sum("probe" not in name for name in launches) == count


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: GroupNorm(4, 6), ValueError, "divisible"),
        (lambda: GroupNorm(0, 6), ValueError, "divisible"),
        (lambda: GroupNorm(2, 6, act="relu"), ValueError, "relu"),
        (lambda: group_norm(torch.ones(2, 6), 2, None, None, 1e-5, "gelu"), ValueError, "gelu"),
        (lambda: GroupNorm(2, 6)(torch.ones(2, 8)), RuntimeError, "weight has shape"),
        (lambda: GroupNorm(2, 6, affine=False)(torch.ones(2, 7)), RuntimeError, "7 channels"),
        (lambda: GroupNorm(2, 6)(torch.ones(6)), RuntimeError, "batch, channels"),
        (lambda: GroupNorm(2, 6)(torch.ones(2, 6).long()), RuntimeError, "floating-point"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(("shape", "layout"), [((1, 1100, 2), "last"), ((260, 4, 3), "first")])
def test_more_partials_than_one_block_of_the_merge(gpu, shape, layout):
    check(arranged(torch.randn(shape, device=gpu), layout), 1, *parameters(shape[1], gpu))


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("shape", [(8, 320, 64, 64), (2, 1280, 8, 8), (1, 128, 250, 251)])
def test_unet_shapes_repeat_without_syncs_in_a_cuda_graph(gpu, shape, layout):
    x, dy = (arranged(torch.randn(shape, device=gpu, dtype=torch.bfloat16), layout) for _ in range(2))
    weight, bias = parameters(shape[1], gpu, torch.bfloat16)
    want = [t.detach() for t in check(x, 32, weight, bias, dy=dy)]
    with no_host_sync():
        differentiate(group_norm, x, 32, weight, bias, 1e-5, "silu", dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = differentiate(group_norm, x, 32, weight, bias, 1e-5, "silu", dy)
    graph.replay()
    assert all(map(torch.equal, got, want))


@pytest.mark.huge
@pytest.mark.parametrize("layout", ["first", "last"])
def test_over_two_billion_elements(gpu, layout):
    """Repeating the positions changes no statistic."""
    x, dy = (torch.randn(1, 64, 1, 4096, device=gpu, dtype=torch.bfloat16) for _ in range(2))
    weight, bias = parameters(64, gpu)
    want = differentiate(formula, x.double(), 32, weight.double(), bias.double(), 1e-5, "silu", dy.double())
    x, dy = (arranged(t.repeat(1, 1, 8400, 1), layout) for t in (x, dy))
    y, dx, dweight, _ = differentiate(group_norm, x, 32, weight, bias, 1e-5, "silu", dy)
    assert_close(y[:, :, -1:], want[0])
    assert_close(dx[:, :, -1:], want[1])
    assert_close(dweight, want[2] * 8400, 10)  # equal terms round alike, so their errors add up
