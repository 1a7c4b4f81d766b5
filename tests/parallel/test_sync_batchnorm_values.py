"""SyncBatchNorm in one process, against the formula."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._ops.batch_norm.course import Settings
from apex._ops.batch_norm.operation import BATCH_NORM
from apex.parallel import SyncBatchNorm
from support import FLOATS, assert_close, no_host_sync, saved_tensors
from support.accesses import accesses_stay_inside
from support.batch_norm import check_step, make_layer, replay_after, step

LAYOUTS = {
    "2-D": ((8, 4), {}),
    "2-D, several rows read as one": ((96, 6), {}),
    "2-D, several runs": ((333, 70), {}),
    "short pieces read as columns": ((70, 8, 3, 3), {}),
    "few rows of many columns": ((4, 40, 5, 5), {}),
    "long pieces": ((2, 3, 1101), {}),
    "one channel": ((3, 1, 50), {}),
    "one sample": ((1, 5, 4, 4), {}),
    "channels last in memory": ((3, 10, 5, 4), {"memory_format": torch.channels_last}),
    "channels last in memory, 5-D": ((2, 3, 2, 3, 3), {"memory_format": torch.channels_last_3d}),
}


@pytest.fixture(autouse=True)
def recorded_at_once():
    with replay_after(0):
        yield


def batch(shape, device, dtype=torch.float32, **layout):
    return (torch.randn(shape) * 1.5 + 0.7).to(device, dtype, **layout)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_matches_the_formula_and_is_kept(device, name):
    shape, layout = LAYOUTS[name]
    layer, x = make_layer(shape[1], device), batch(shape, device, **layout)
    for _ in range(2):  # the second is replayed
        got = check_step(layer, x + torch.rand(()))
        assert got["y"].is_contiguous(**layout) and got["dx"].is_contiguous(**layout)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("relu, added", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("channel_last", [False, True])
def test_the_added_tensor_and_the_relu(device, channel_last, relu, added, training):
    layer = make_layer(8, device, channel_last=channel_last, fuse_relu=relu).train(training)
    for x, z in batch((2, 2, 5, 8, 8), device, torch.float16):
        check_step(layer, x, z.transpose(1, 2) if added else None)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "input_dtype, layer_dtype",
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float16),
        (torch.float32, torch.bfloat16),
        (torch.float64, torch.float64),
    ],
)
def test_dtypes(device, input_dtype, layer_dtype, training):
    layer = make_layer(8, device).to(layer_dtype).train(training)
    got = check_step(layer, batch((5, 8, 8), device, input_dtype))
    assert got["running_var"].dtype == got["dweight"].dtype == layer_dtype


@pytest.mark.parametrize("momentum", [None, 0, 0.6, 1])
def test_momentum(device, momentum):
    layer = make_layer(4, device, momentum=momentum, eps=0.3)
    for _ in range(3):
        check_step(layer, batch((8, 4), device))
    assert layer.num_batches_tracked == 3


@pytest.mark.parametrize("training", [True, False])
def test_without_parameters_or_buffers_the_batch_is_used_in_both_modes(device, training):
    layer = make_layer(4, device, affine=False, track_running_stats=False).train(training)
    check_step(layer, batch((8, 4), device, torch.float16) + 8)


@settings(max_examples=8)
@given(data=st.data())
def test_any_shape_stride_and_offset(device, data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    shape = [data.draw(st.integers(5, 40)), *shape]
    dtype, channel_last = data.draw(st.sampled_from(FLOATS)), data.draw(st.booleans())

    def strided():
        order = data.draw(st.permutations(range(len(shape))))
        gap, offset = data.draw(st.integers(1, 2)), data.draw(st.integers(0, 1))
        flat = batch((torch.Size(shape).numel() * gap + offset,), device, dtype)[offset::gap]
        return flat.view([shape[i] for i in order]).permute([order.index(i) for i in range(len(shape))])

    torch.manual_seed(0)
    check_step(
        make_layer(shape[-1 if channel_last else 1], device, channel_last=channel_last), strided(), None, strided()
    )


def test_many_positions_with_an_odd_channel_count(device):
    layer = make_layer(65, device, channel_last=True, momentum=1.0)
    x = batch((1, 100, 100, 65), device)
    layer(x)
    assert_close(layer.running_mean, x.double().mean((0, 1, 2)))
    assert_close(layer.running_var, x.double().var((0, 1, 2)))


@pytest.mark.parametrize("shape", [(333, 70), (2, 3, 1101), (70, 8, 3, 3)])
def test_a_large_mean_leaves_the_variance_whole(kernel_device, shape):
    layer, x = make_layer(shape[1], kernel_device, momentum=1.0), batch(shape, kernel_device) + 1000
    layer(x)
    assert_close(layer.running_var, x.double().transpose(0, 1).flatten(1).var(1), roundings=4)


def test_a_constant_input_gives_the_bias(kernel_device):
    layer = make_layer(70, kernel_device)
    assert torch.equal(layer(torch.full((333, 70), 1e30, device=kernel_device)), layer.bias.expand(333, 70))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_spoils_its_own_channel_only(device, value):
    x = batch((5, 8, 8), device, torch.float16)
    x[3, 2, 1] = value
    y = make_layer(8, device, fuse_relu=True)(x)
    assert y[:, 2].isnan().all() and y[:, [0, 1, 3, 4, 5, 6, 7]].isfinite().all()


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("shape", [(0, 4), (0, 4, 3), (2, 4, 0)])
def test_an_empty_batch_gives_zero_gradients_and_keeps_the_statistics(device, shape, momentum):
    layer, x = make_layer(4, device, momentum=momentum), batch(shape, device)
    before = layer.running_mean.clone(), layer.running_var.clone()
    got = step(layer, x, None, x)
    assert got["y"].shape == got["dx"].shape == shape
    assert got["dweight"].tolist() == got["dbias"].tolist() == [0] * 4
    assert torch.equal(layer.running_mean, before[0]) and torch.equal(layer.running_var, before[1])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(device, wanted, training):
    layer = make_layer(8, device, fuse_relu=True).train(training)
    x, z, dy = batch((3, 5, 8, 8), device, torch.float16)
    want = step(layer, x, z, dy)[("dx", "dz", "dweight", "dbias")[wanted]]
    inputs = [x.clone(), z.clone(), *layer.requires_grad_(False).parameters()]
    inputs[wanted].requires_grad_()
    layer(*inputs[:2]).backward(dy)
    assert_close(inputs[wanted].grad, want)


def test_backward_changes_nothing_and_repeats(device):
    layer = make_layer(8, device, fuse_relu=True)
    x, z, dy = (tensor.clone().requires_grad_() for tensor in batch((3, 5, 8, 8), device, torch.float16))
    copies = [tensor.clone() for tensor in (x, z, dy)]
    y = layer(x, z)
    first, second = (torch.autograd.grad(y, (x, z, layer.weight), dy, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, (*first, x, z, dy), (*second, *copies)))


def test_training_between_an_evaluation_and_its_backward(kernel_device):
    layer, (x, dy) = make_layer(4, kernel_device).eval(), batch((2, 8, 4), kernel_device)
    want = step(layer, x, None, dy)["dweight"]
    y = layer(x)
    layer.train()(x * 9)
    assert torch.equal(torch.autograd.grad(y, layer.weight, dy)[0], want)


@pytest.mark.parametrize(
    "shape, z, error, message",
    [
        ((4,), None, ValueError, "needs a batch dimension"),
        ((1, 4), None, ValueError, "more than 1 value per channel"),
        ((1, 4, 1, 1), None, ValueError, "more than 1 value per channel"),
        ((3, 5), None, RuntimeError, "5 channels in dimension 1"),
        ((3, 4), (1, 4), RuntimeError, r"z has shape \(1, 4\)"),
    ],
)
def test_bad_input_is_refused_before_anything_changes(device, shape, z, error, message):
    layer = SyncBatchNorm(4).to(device)
    with pytest.raises(error, match=message):
        layer(batch(shape, device), z and batch(z, device))
    assert layer.num_batches_tracked == 0 and not layer.running_mean.any()


def test_integers_and_another_device_are_refused():
    with pytest.raises(RuntimeError, match="must be floating-point"):
        SyncBatchNorm(4)(torch.ones(3, 4, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="weight is on meta"):
        SyncBatchNorm(4, device="meta")(torch.ones(3, 4))


def test_only_a_shape_that_keeps_coming_is_recorded(kernel_device):
    from apex._runtime import replay

    layer = make_layer(4, kernel_device, momentum=None, eps=0.125)
    with replay_after(2), mock.patch.object(replay, "_record", wraps=replay._record) as record:
        for rows, recorded in ((8, 0), (9, 0), (8, 0), (8, 4), (8, 4)):
            check_step(layer, batch((rows, 4), kernel_device))
            assert record.call_count == recorded


@pytest.mark.parametrize("side, channels_last, is_small", [(56, False, True), (224, False, False), (224, True, True)])
def test_long_channels_do_not_go_to_pytorchs_operator(side, channels_last, is_small):
    x, vectors = torch.empty(8, 3, side, side, device="meta"), torch.empty(4, 3, device="meta")
    settings = Settings(True, 0.1, 1, 1e-5, False, False, channels_last)
    assert BATCH_NORM.is_small(x, None, *vectors, None, *settings) == is_small


def test_three_launches_each_way_and_only_the_input_is_kept(kernel_device, launches):
    layer, x = make_layer(8, kernel_device, fuse_relu=True), batch((5, 8, 8), kernel_device, torch.float16)
    step(layer, x, None, x)
    launches.clear()
    y, saved = saved_tensors(lambda: layer(x.requires_grad_()))
    assert len(launches) == 3
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 17] == [x.data_ptr()]
    y.backward(x)
    assert len(launches) == 6


@pytest.mark.parametrize("name", LAYOUTS)
def test_kernels_stay_inside_their_tensors(kernel_device, name):
    shape, layout = LAYOUTS[name]
    x = batch(shape, kernel_device, **layout)
    with accesses_stay_inside(kernel_device) as loaded:
        step(make_layer(shape[1], kernel_device, fuse_relu=True), x, x + 1, x - 1)
    assert x.data_ptr() + 4 * (x.numel() - 1) in loaded


@pytest.mark.parametrize(
    "shape",
    [(64, 64, 28, 28), (4, 32, 129, 129), (256, 512, 7, 7), (24, 2048, 12, 12), (100001, 24), (16, 3, 224, 224)],
)
def test_full_size_layers(gpu, shape):
    x = batch(shape, gpu, torch.float16)
    check_step(make_layer(shape[1], gpu), x)
    if len(shape) == 4:
        check_step(make_layer(shape[1], gpu), x.contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize("shape", [(64, 64, 28, 28), (100001, 24)])
def test_steps_back_to_back_repeat_bit_for_bit(gpu, shape):
    """A kernel may be scheduled before the last has ended, and must not read what an earlier step left."""
    layer, batches = make_layer(shape[1], gpu), batch((2, *shape), gpu, torch.float16)
    batches[1] *= 3
    wanted = [check_step(layer, x, None, x.flip(0)) for x in batches]
    torch.cuda._sleep(10**8)  # lets the host run ahead
    steps = [step(layer, x, None, x.flip(0)) for _ in range(10) for x in batches]
    for got, want in zip(steps, wanted * 10):
        assert all(torch.equal(got[name], want[name]) for name in ("y", "dx", "dweight", "dbias"))


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(3 * 2**23, 96), (6, 3, 2**27), (24576, 2048, 48), (3, 1, 3 * 2**28)])
def test_more_than_two_billion_elements(gpu, shape):
    """Copies of one small batch have its statistics, so they must have its output and gradient."""
    few = (min(shape[0], 6), shape[1], *(min(size, 64) for size in shape[2:]))
    copies = [whole // part for whole, part in zip(shape, few)]
    layer, (x, dy) = make_layer(shape[1], gpu), batch((2, *few), gpu, torch.float16)
    want = check_step(layer, x, None, dy)
    got = step(layer, x.repeat(copies), None, dy.repeat(copies))
    for name in ("y", "dx"):
        assert_close(got[name][tuple(slice(size) for size in few)], want[name], roundings=2)
        assert_close(got[name][tuple(slice(-size, None) for size in few)], want[name], roundings=2)


def test_the_host_never_waits_for_a_cumulative_average(gpu):
    layer, x = make_layer(4, gpu, momentum=None), batch((8, 4), gpu)
    step(layer, x, None, x)
    with no_host_sync():
        step(layer, x, None, x)
    assert layer.num_batches_tracked == 2
