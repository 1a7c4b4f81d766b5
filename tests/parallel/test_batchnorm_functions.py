import pytest
import torch

from apex.parallel import optimized_sync_batchnorm_kernel, sync_batchnorm_kernel
from support import assert_close
from support.batch_norm import formula, make_layer, widened
from support.layers import DTYPES
from support.ranks import on_ranks, the_device

BY_GIVEN_STATISTICS = sync_batchnorm_kernel.SyncBatchnormFunction.apply
AS_THE_LAYER = optimized_sync_batchnorm_kernel.SyncBatchnormFunction.apply


def check_given_statistics(rank, shapes, device, dtype=torch.float32, has_weight=True, has_bias=True):
    """The statistics are not those of the batch. Each rank's input has one of `shapes`."""
    torch.manual_seed(0)
    parts = [torch.randn(2, *shape).to(dtype) for shape in shapes]
    weight, bias, mean, variance = torch.rand(4, shapes[0][1], dtype=torch.promote_types(dtype, torch.float32)) + 0.5
    x, dy = parts[rank].to(device)
    leaves = [
        t.to(device).requires_grad_() if has else None for t, has in ((x, True), (weight, has_weight), (bias, has_bias))
    ]
    statistics = [mean.to(device, copy=True), variance.to(device, copy=True)]
    y = BY_GIVEN_STATISTICS(*leaves, *statistics, 0.1, None, len(shapes))
    assert torch.equal(torch.stack(statistics).cpu(), torch.stack((mean, variance)))
    statistics[0].zero_()
    y.backward(dy)

    rows = [part.double().movedim(2, -1).flatten(1, -2) for part in parts]
    first = sum(dy.mean(0) for _, dy in rows) / len(rows)
    second = sum((dy * (x - mean)).mean(0) for x, dy in rows) / len(rows)
    (own, upstream), rstd = rows[rank], (variance.double() + 0.1).rsqrt()
    gain, centred = (weight if has_weight else 1) * rstd, own - mean
    assert_close(y.movedim(1, -1).flatten(0, -2), centred * gain + bias * has_bias)
    assert_close(
        leaves[0].grad.movedim(1, -1).flatten(0, -2), gain * (upstream - first - centred * rstd**2 * second), 2
    )
    for leaf, want in zip(leaves[1:], ((upstream * centred * rstd).sum(0), upstream.sum(0))):
        if leaf is not None:
            assert_close(leaf.grad, want)


def check_layer(rank, sizes, device, training=True, **options):
    torch.manual_seed(0)
    layer = make_layer(4, device, momentum=0.3, **options).train(training)
    x, z, dy = torch.randn(3, sum(sizes), 4, 4)
    own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    exact = list(map(widened, (x, z, layer.weight, layer.bias)))
    want, buffers = formula(layer, *exact)
    leaves = [x[own].to(device).requires_grad_(), z[own].to(device).requires_grad_(), layer.weight, layer.bias]
    settings = (layer.eps, training, 0.3, None, layer.channel_last, layer.fuse_relu)
    y = AS_THE_LAYER(*leaves, layer.running_mean, layer.running_var, *settings)
    assert_close(y, want[own], 2)
    gradients = torch.autograd.grad(y, leaves, dy[own].to(device))
    wanted = [whole[own] for whole in torch.autograd.grad(want, exact[:2], dy.double(), retain_graph=True)]
    for got, expected in zip(gradients, [*wanted, *torch.autograd.grad(want[own], exact[2:], dy[own].double())]):
        assert_close(got, expected, 2)
    for name in ("running_mean", "running_var"):
        assert_close(getattr(layer, name), buffers[name], 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "has_weight", "has_bias"), [((6, 4), True, True), ((3, 5, 2, 3), False, True), ((2, 3, 7), False, False)]
)
def test_given_statistics(device, dtype, shape, has_weight, has_bias):
    check_given_statistics(0, [shape], device, dtype, has_weight, has_bias)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"fuse_relu": True}, {"fuse_relu": True, "channel_last": True}])
def test_the_layer_as_a_function(device, training, options):
    check_layer(0, [5], device, training, **options)


def both(rank):
    device = the_device()
    check_given_statistics(rank, [(3, 4, 2), (5, 4, 2)], device)
    check_layer(rank, [2, 5], device, fuse_relu=True)
    if rank:  # evaluation must not communicate
        check_layer(0, [3], device, training=False)


def test_on_two_ranks(device):
    on_ranks(2, both, device=device)


def test_both_run_on_our_kernels(kernel_device, launches):
    check_given_statistics(0, [(6, 4)], kernel_device)
    assert (count := len(launches)) >= 3
    check_layer(0, [5], kernel_device)
    assert len(launches) > count


def test_bad_input():
    x, ones = torch.ones(2, 4), torch.ones(4)
    with pytest.raises(RuntimeError, match="mean has shape"):
        BY_GIVEN_STATISTICS(x, None, None, ones[1:], ones, 1e-5, None, 1)
    with pytest.raises(ValueError, match="Pass both"):
        AS_THE_LAYER(x, None, None, None, None, None, 1e-5, False)
