import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import xentropy_cuda
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from support import FLOATS, assert_close, saved_tensors
from support.accesses import accesses_stay_inside
from support.row_softmax import LAYOUTS, assert_replays_without_sync, laid_out, with_gradient

loss = SoftmaxCrossEntropyLoss.apply
INF = float("inf")


def formula(x, labels, smoothing, padding):
    lse = x.logsumexp(1)
    losses = (1 - smoothing) * (lse - x[torch.arange(len(x)), labels.clamp(0, x.shape[1] - 1)])
    if smoothing:
        losses = losses + smoothing * (lse - x.mean(1))
    return torch.where(labels == padding, 0.0, losses)


def check(x, labels, smoothing, padding=-100):
    upstream = torch.randn(len(x))
    got = with_gradient(lambda x: loss(x, labels, smoothing, padding), x, upstream)
    want = with_gradient(lambda x: formula(x, labels.cpu(), smoothing, padding), x.double().cpu(), upstream)
    assert (got[0].dtype, got[1].dtype) == (torch.promote_types(x.dtype, torch.float32), x.dtype)
    assert_close(got[0], want[0])
    assert_close(got[1], want[1])


def problem(device, rows=5, classes=131, dtype=torch.float32):
    return torch.randn(rows, classes).to(device, dtype), torch.randint(1, classes, (rows,)).to(device)


@given(
    rows=st.integers(1, 19),
    classes=st.integers(1, 300) | st.sampled_from([128, 1000, 1025]),
    dtype=st.sampled_from(FLOATS),
    layout=LAYOUTS,
    smoothing=st.sampled_from([0, 0.1, 1.0]),
    padding=st.sampled_from([0, -100, 3]),
)
def test_matches_the_formula(device, rows, classes, dtype, layout, smoothing, padding):
    torch.manual_seed(rows)
    x = laid_out(2 * torch.randn(rows, classes).to(device, dtype), layout)
    labels = torch.randint(classes, (2 * rows,)).to(device)[::2]
    labels[1::3] = padding
    check(x, labels, smoothing, padding)


@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [(3, 50257, torch.float16), (9, 8199, torch.bfloat16), (2, 8192, torch.float32), (300, 3, torch.float32)],
)
def test_long_rows_and_many_rows_with_labels_on_the_edges(device, rows, classes, dtype):
    x, labels = problem(device, rows, classes, dtype)
    labels[0], labels[1] = classes - 1, 0
    check(x, labels, 0.1)


@pytest.mark.parametrize("layout", ["contiguous", "offset", "padded", "transposed"])
def test_no_access_leaves_a_tensor_whatever_the_labels(kernel_device, layout):
    x = laid_out(problem(kernel_device, 5, 131, torch.float16)[0], layout)
    labels = torch.tensor([-(2**40), 130, -1, 131, 2**32 + 1])
    with accesses_stay_inside(kernel_device) as loaded:
        with_gradient(lambda x: loss(x, labels, 0.1), x, torch.ones(5))
        losses, lse = xentropy_cuda.forward(x, labels, 0.1, True)
        xentropy_cuda.backward(losses, x, lse, labels, 0.1)
    assert x[-1, -1].data_ptr() in loaded


def test_a_label_that_is_no_class_counts_as_padding(device):
    x, _ = problem(device, 4)
    x[0] = float("nan")
    labels = torch.tensor([-100, 5, 131, 2**32 + 1], device=device)
    losses, dx = with_gradient(lambda x: loss(x, labels, 0.1), x, torch.tensor([float("nan"), 1, 1, 1]))
    assert losses.ne(0).tolist() == dx.ne(0).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("classes", [37, 9001])
def test_finite_wherever_pytorch_is(device, classes):
    x, labels = problem(device, 4, classes)
    labels[:] = classes - 20
    x[0, :-30], x[1, -10:], x[2], x[3, :9] = -INF, -INF, x[2] * 1e37, torch.finfo().min
    check(x, labels, 0.0)
    assert loss(x, labels, 0.1)[:2].tolist() == [INF, INF]


def test_a_large_common_offset_costs_no_digits(device):
    x, labels = problem(device)
    check(x + 1e5, labels, 0.1)


def test_nan_and_infinity_reach_loss_and_gradient(device):
    x, labels = problem(device, 3)
    x[0, 0], x[1, 50] = float("nan"), INF
    losses, dx = with_gradient(lambda x: loss(x, labels), x, torch.ones(3))
    assert losses.isfinite().tolist() == dx.isfinite().all(1).tolist() == [False, False, True]


def test_arguments_and_upstream_gradient_are_left_alone_and_backward_repeats(device):
    x, labels = problem(device, dtype=torch.bfloat16)
    labels[2], upstream = 0, torch.randn(5).to(device)
    before = [tensor.clone() for tensor in (x, labels, upstream)]
    losses = loss(x.requires_grad_(), labels, 0.1)
    first, second = (torch.autograd.grad(losses, x, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert all(map(torch.equal, before, (x, labels, upstream)))
    assert torch.equal(loss(x.detach(), labels, 0.1), losses)


def test_losses_may_be_edited_summed_and_joined_by_a_second_loss(device):
    x, labels = problem(device)
    weights = torch.arange(5, device=device)

    def total(losses, x):
        return losses.mul_(weights).sum() + x.square().sum()

    got = with_gradient(lambda x: total(loss(x, labels), x) + loss(x, labels).sum(), x, torch.ones(()))
    plain = lambda x: F.cross_entropy(x, labels, reduction="none")  # noqa: E731
    assert_close(got[1], with_gradient(lambda x: total(plain(x), x) + plain(x).sum(), x.double(), torch.ones(()))[1])


def test_backward_keeps_only_the_logits_and_numbers_per_row(device):
    x, labels = problem(device, dtype=torch.float16)
    _, saved = saved_tensors(lambda: loss(x.requires_grad_(), labels, 0.1))
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > len(x)] == [x.data_ptr()]


def test_one_launch_each_way(kernel_device, launches):
    x, labels = problem(kernel_device)
    with_gradient(lambda x: loss(x, labels), x, torch.ones(5))
    assert [name for name in launches if "entropy" in name] == ["_cross_entropy_forward", "_cross_entropy_backward"]


def test_no_rows_float64_and_autocast(device):
    check(*problem(device, 0), 0.1)
    check(*problem(device, dtype=torch.float64), 0.1)
    with torch.autocast(device.type, torch.bfloat16):
        check(*problem(device), 0.1)
        check(*problem(device, dtype=torch.float16), 0.1)


def test_second_derivative(device):
    x, labels = problem(device)

    def slope(function):
        return lambda x: torch.autograd.grad(function(x, labels, 0.1, 0).square().sum(), x, create_graph=True)[0]

    assert_close(with_gradient(slope(loss), x, x)[1], with_gradient(slope(formula), x.double(), x)[1], roundings=2)


@pytest.mark.parametrize("options", [(), (0.1, 3, True)])
def test_compile_vmap_and_meta(options):
    x, labels = problem("cpu")
    function, upstream = lambda x: loss(x, labels, *options), torch.randn(5)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for got, want in zip(with_gradient(compiled, x, upstream), with_gradient(function, x, upstream)):
        assert_close(got, want)
    assert_close(torch.vmap(function)(torch.stack((x, 2 * x)))[1], function(2 * x))
    assert loss(x.to("meta"), labels.to("meta"), *options).shape == (5,)


@pytest.mark.parametrize("dtype", FLOATS)
def test_extension_module_has_no_padding_index_and_survives_any_label(device, dtype):
    x, _ = problem(device, 4, dtype=dtype)
    labels, upstream = torch.tensor([0, -100, 131, 7], device=device), torch.randn(4).to(device)
    losses, lse = xentropy_cuda.forward(x.requires_grad_(), labels, 0.1, True)
    dx = xentropy_cuda.backward(upstream, x, lse, labels, 0.1)
    assert not losses.requires_grad and not dx.requires_grad and losses.isfinite().all()
    assert_close(lse, x.double().logsumexp(1))
    assert_close(losses[::3], formula(x.double(), labels, 0.1, -1)[::3])
    targets = 0.9 * (labels[:, None] == torch.arange(131, device=device)).double() + 0.1 / 131
    assert_close(dx, upstream[:, None] * (x.double().softmax(1) - targets))
    assert xentropy_cuda.forward(x, labels, 0.1, False)[1].dtype == dtype


def test_bad_arguments_are_named(device):
    x, labels = problem(device)
    for message, arguments in {
        "logits has shape": (x[None], labels),
        "logits has dtype": (x.long(), labels),
        "labels has shape": (x, labels[1:]),
        "labels has dtype": (x, labels.float()),
        "labels is on meta": (x, labels.to("meta")),
        "smoothing is 1.5": (x, labels, 1.5),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            loss(*arguments)
    with pytest.raises(RuntimeError, match="log_sum_exp has shape"):
        xentropy_cuda.backward(x[:, 0], x, x[0], labels, 0.0)


@pytest.mark.parametrize("rows", [4, 2000])
def test_no_host_sync_and_cuda_graphs(gpu, rows):
    x, labels = problem(gpu, rows, 50257, torch.float16)
    assert_replays_without_sync(lambda x: loss(x, labels, 0.1), x, torch.randn(rows, device=gpu))


@pytest.mark.parametrize("layout", ["contiguous", "padded", "transposed"])
def test_only_the_gradient_is_allocated(gpu, layout):
    x, labels = problem(gpu, 1024, 50257, torch.float16)
    x = laid_out(x, layout)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradient(lambda x: loss(x, labels, 0.1), x, torch.ones(1024))
    assert torch.cuda.max_memory_allocated() - before < 1.1 * x.numel() * x.element_size()


@pytest.mark.huge
def test_over_two_billion_logits(gpu):
    x, labels = (
        torch.randn(43000, 50257, device=gpu, dtype=torch.float16),
        torch.randint(1, 50257, (43000,), device=gpu),
    )
    got = with_gradient(lambda x: loss(x, labels, 0.1), x, torch.ones(43000))
    want = with_gradient(lambda x: formula(x, labels[-4:], 0.1, 0), x[-4:].double(), torch.ones(4))
    assert_close(got[0][-4:], want[0])
    assert_close(got[1][-4:], want[1])
