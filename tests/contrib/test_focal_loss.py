import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from apex._kernels.launch.launcher import multiprocessors
from apex.contrib.focal_loss.focal_loss import FocalLoss, focal_loss
from support import FLOATS, assert_close, no_host_sync, saved_tensors


def formula(logits, labels, positives, real, alpha, gamma, smoothing=0.0):
    p, labels = logits[labels != -2][:, :real], labels[labels != -2]
    hot = (labels[:, None] == torch.arange(real, device=p.device)).double()
    log_yes, log_no = F.logsigmoid(p), F.logsigmoid(-p)
    target = hot * (1 - smoothing) + smoothing / 2
    factor = hot * alpha * (gamma * log_no).exp() + (1 - hot) * (1 - alpha) * (gamma * log_yes).exp()
    return (factor * (-target * log_yes - (1 - target) * log_no)).sum() / positives.reshape(())


def differentiate(function, logits, *arguments):
    logits = logits.detach().requires_grad_()
    loss = function(logits, *arguments)
    return loss, torch.autograd.grad(loss * 3, logits)[0]


def check(logits, labels, *options, function=focal_loss):
    positives = torch.tensor([2.5], device=logits.device)
    loss, gradient = differentiate(function, logits, labels, positives, *options)
    want = differentiate(formula, logits.double(), labels, positives, *options)
    assert (loss.dtype, gradient.dtype) == (torch.float32, logits.dtype)
    assert_close(loss, want[0])
    assert_close(gradient, want[1])
    return loss, gradient


def example(device, anchors=9, classes=6):
    return torch.randn(anchors, classes, device=device), torch.randint(-2, classes, (anchors,), device=device)


@given(
    leading=st.sampled_from([(), (5,), (2, 33), (700,)]),
    columns=st.sampled_from([(1, 1), (3, 2), (7, 7), (8, 8), (9, 9), (12, 10), (16, 13), (91, 90)]),
    dtype=st.sampled_from(FLOATS),
    step=st.sampled_from([1, 2]),
    offset=st.sampled_from([0, 1]),
    gamma=st.sampled_from([0, 0.3, 2.0, 5.5]),
    smoothing=st.sampled_from([0.0, 0.2]),
)
def test_matches_the_formula(device, leading, columns, dtype, step, offset, gamma, smoothing):
    torch.manual_seed(0)
    shape = torch.Size((*leading, columns[0]))
    logits = (3 * torch.randn(offset + step * shape.numel())).to(device, dtype)[offset::step].view(shape)
    labels = torch.randint(-3, columns[0], (*leading, 2), device=device)[..., 0]
    check(logits, labels, columns[1], 0.3, gamma, smoothing)


@pytest.mark.parametrize(("anchors", "classes"), [(1400, 7), (500, 13), (512, 8), (2, 5003)])
def test_anchors_that_cross_vectors_and_programs(device, anchors, classes):
    logits, labels = example(device, anchors, classes)
    check(logits.half(), labels, classes, 0.25, 2.0, function=FocalLoss.apply)


@pytest.mark.parametrize("classes", [80, 91])
def test_enough_anchors_for_a_program_to_take_several_blocks(kernel_device, classes):
    anchors = 2**18 * multiprocessors(kernel_device) // classes + 70
    logits, labels = example(kernel_device, anchors, classes)
    check(logits.half(), labels, classes, 0.25, 2.0)


def test_easy_negatives_keep_their_digits(device):
    logits, labels = example(device)
    check(logits - 14, torch.full_like(labels, -1), 6, 0.25, 0.5)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0, 50.0])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_huge_logits_stay_finite(device, gamma, smoothing):
    logits = torch.tensor([[1e38, -1e38, 200, -200, 0], [1e4, -3e38, 90, -90, -0.0]], device=device)
    loss, gradient = check(logits, torch.tensor([0, 3], device=device), 5, 0.25, gamma, smoothing)
    assert loss.isfinite() and gradient.isfinite().all()


def test_what_does_not_count_may_hold_anything(device):
    logits, _ = example(device, 4)
    logits[1], logits[:, 5] = float("nan"), float("inf")
    loss, gradient = check(logits, torch.tensor([2**32 + 1, -2, -(2**40), 5], device=device), 5, 0.25, 2.0)
    assert loss.isfinite() and not gradient[1].any() and not gradient[:, 5].any()


def test_ignored_anchors_that_fill_whole_vectors_may_hold_anything(device):
    logits, labels = example(device, 600, 8)
    logits[labels == -2] = float("nan")
    loss, gradient = check(logits, labels, 8, 0.25, 2.0)
    assert loss.isfinite() and not gradient[labels == -2].any()


def test_a_negative_masked_with_minus_infinity_adds_nothing(device):
    logits, labels = example(device)
    arguments = labels.clamp(max=4), logits.new_ones(1), 6, 0.25, 2.0
    found, want = [
        differentiate(focal_loss, logits.where(torch.arange(6, device=device) < 5, low), *arguments)
        for low in (-torch.inf, -200)
    ]
    torch.testing.assert_close(found, want, rtol=0, atol=0)


def test_a_nan_that_counts_is_seen(device):
    logits, labels = example(device)
    logits[0, 0] = float("nan")
    loss, gradient = differentiate(focal_loss, logits, labels.abs(), logits.new_ones(1), 6, 0.25, 2.0)
    assert loss.isnan() and gradient[0, 0].isnan()


def test_no_anchors_float64_and_autocast(device):
    assert check(*example(device, 0), 6, 0.25, 2.0)[0] == 0
    logits, labels = example(device)
    check(logits.double(), labels.int(), 6, 0.25, 2.0)
    with torch.autocast(device.type, torch.bfloat16):
        check(logits, labels, 6, 0.25, 2.0)


def test_backward_repeats_and_changes_nothing(device):
    (logits, labels), positives = example(device), torch.tensor(4.0, device=device, requires_grad=True)
    before = logits.clone()
    loss = focal_loss(logits.requires_grad_(), labels, positives, 6, 0.25, 2.0)
    loss *= 2
    loss.backward(retain_graph=True)
    once = logits.grad.clone()
    loss.backward()
    assert torch.equal(logits.grad, 2 * once) and torch.equal(logits, before) and positives.grad is None


def test_second_derivative(device):
    logits, labels = example(device)

    def second(function, x):
        loss = function(x.requires_grad_(), labels, x.new_ones(1), 6, 0.25, 2.0, 0.1)
        return torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), x)[0]

    assert_close(second(focal_loss, logits.clone()), second(formula, logits.double()))


@pytest.mark.parametrize("function", [focal_loss, FocalLoss.apply], ids=["function", "apply"])
def test_compiles_whole(kernel_device, function):
    torch.compiler.reset()
    compiled = torch.compile(lambda *arguments: function(*arguments), fullgraph=True, backend="aot_eager")
    check(*example(kernel_device), 5, 0.25, 2.0, function=compiled)


def test_saves_only_its_arguments(kernel_device):
    tensors = (*example(kernel_device), torch.ones(1, device=kernel_device))
    _, saved = saved_tensors(lambda: focal_loss(tensors[0].requires_grad_(), *tensors[1:], 6, 0.25, 2.0))
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in tensors]


@pytest.mark.parametrize(
    ("index", "value", "words"),
    [
        (0, torch.ones(9, 6).long(), "floating-point"),
        (1, torch.zeros(8).long(), "one target for each row"),
        (1, torch.zeros(9), "class indices"),
        (2, torch.ones(2), "one element"),
        (2, 3.0, "one element"),
        (2, torch.ones(1, device="meta"), "is on meta"),
        (3, 7, "num_real_classes is 7"),
        (5, -1.0, "gamma"),
        (6, 10.0, "label_smoothing is 10"),
    ],
)
def test_bad_input(index, value, words):
    arguments = [*example("cpu"), torch.ones(1), 6, 0.25, 2.0, 0.0]
    arguments[index] = value
    with pytest.raises(RuntimeError, match=words):
        focal_loss(*arguments)


def test_repeats_without_syncs_in_a_cuda_graph(gpu):
    logits, labels = example(gpu, 20011, 264)
    want = [t.detach() for t in check(logits.half(), labels, 264, 0.25, 2.0)]
    arguments = (logits.half(), labels, torch.tensor([2.5], device=gpu), 264, 0.25, 2.0)
    with no_host_sync():
        differentiate(focal_loss, *arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = differentiate(focal_loss, *arguments)
    graph.replay()
    assert all(map(torch.equal, got, want))


@pytest.mark.huge
def test_over_two_billion_elements(gpu):
    (logits, labels), one, copies = example(gpu, 1001, 91), torch.ones(1, device=gpu), 24000
    logits = logits.bfloat16()
    want = differentiate(formula, logits.double(), labels, one, 91, 0.25, 2.0)
    loss, gradient = differentiate(focal_loss, logits.repeat(copies, 1), labels.repeat(copies), one, 91, 0.25, 2.0)
    assert_close(loss, want[0] * copies)
    assert_close(gradient[-1001:], want[1])
