"""The transducer beside a float64 recursion, and beside the references that NVIDIA Apex's tests import."""

import itertools

import pytest
import torch

from apex.contrib.transducer import TransducerJoint, TransducerLoss
from apex.contrib.transducer._transducer_ref import transducer_joint_reference, transducer_loss_reference
from support import assert_close


def exact(x, labels, f_len, y_len, blank, upstream):
    """α with 0 in the padding, the gradient and the losses, cell by cell."""
    x = x.detach().double().cpu().requires_grad_()
    alphas, losses = torch.zeros(x.shape[:3], dtype=torch.float64), []
    for b, (logp, frames, tokens) in enumerate(zip(x.log_softmax(3), f_len.tolist(), y_len.tolist())):
        waits = [row.unbind() for row in logp[..., blank]]
        emits = [row.unbind() for row in logp[:, torch.arange(tokens), labels[b, :tokens].cpu()]]
        alpha = {}
        for t, u in itertools.product(range(frames), range(tokens + 1)):
            ways = [alpha[t - 1, u] + waits[t - 1][u]] if t else []
            ways += [alpha[t, u - 1] + emits[t][u - 1]] if u else []
            alpha[t, u] = torch.stack(ways).logsumexp(0) if ways else logp.new_zeros(())
            alphas[b, t, u] = alpha[t, u].item()
        losses.append(-alpha[frames - 1, tokens] - waits[frames - 1][tokens])
    losses = torch.stack(losses)
    return alphas, torch.autograd.grad(losses, x, upstream.double().cpu())[0], losses.detach()


def utterances(f_len, y_len, classes, device, dtype):
    x = torch.randn(len(f_len), max(f_len), max(y_len) + 1, classes).to(device, dtype).requires_grad_()
    labels = torch.randint(1, classes, (len(f_len), max(y_len)))
    return x, labels.to(device), torch.tensor(f_len, device=device), torch.tensor(y_len, device=device), 0


def test_a_float16_gradient_is_off_by_its_rounding_and_by_float32_s_error(device):
    batch = utterances([51, 23, 40], [20, 11, 24], 16, device, torch.float16)
    upstream = torch.ones(3, device=device).half()
    (got,) = torch.autograd.grad(TransducerLoss()(*batch), batch[0], upstream)
    _, want, losses = exact(*batch, upstream)
    # An entry is a difference of shares of probability, which are at most 1: exp(α + β − log P). Each of the three
    # terms has been rounded on each of up to 71 diagonals, evenly within half a float32 step of a number below 256.
    assert losses.max() < 256
    deviation = (3 * 71) ** 0.5 * 2**-17 / 3**0.5
    half_step = 2 ** want.abs().clamp(min=2**-14).log2().floor() * 2**-11
    assert ((got.double().cpu() - want).abs() <= half_step + 2 * deviation).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_the_loss_s_reference(device, dtype):
    batch, upstream = utterances([4, 2, 3], [1, 3, 0], 5, device, dtype), torch.randn(3).to(device, dtype)
    alphas, betas, dx, losses = transducer_loss_reference(*batch, upstream)
    for got, want in zip((alphas, dx, losses), exact(*batch, upstream)):
        assert_close(got, want)
    assert dx is batch[0].grad and alphas.dtype == betas.dtype == torch.promote_types(dtype, torch.float32)
    assert torch.equal(losses, -betas[:, 0, 0].to(dtype)) and betas.count_nonzero() == 4 * 2 + 2 * 4 + 3


@pytest.mark.parametrize(
    ("packed", "relu", "dropout"), [(False, True, True), (True, False, False), (True, True, False)]
)
def test_the_joint_s_reference(device, packed, relu, dropout):
    f, g = (torch.randn(2, length, 8, device=device, requires_grad=True) for length in (4, 3))
    f_len, g_len = torch.tensor([[4, 2], [2, 3]], device=device)
    valid = torch.zeros(2, 4, 3, dtype=torch.bool, device=device)
    valid[0, :, :2] = valid[1, :2] = True
    upstream = torch.randn(2, 4, 3, 8, device=device) * valid[..., None]
    joint = TransducerJoint(packed, relu, dropout, dropout_prob=0.25, probe_mask=True)
    h = joint(f, g, f_len, g_len, (f_len * g_len).cumsum(0), 14)
    want = (h, *torch.autograd.grad(h, (f, g), upstream[valid] if packed else upstream))
    mask = joint.mask_probe[0] if dropout else None
    for got, wanted in zip(
        transducer_joint_reference(f, g, upstream, f_len, g_len, packed, relu, dropout, 0.25, mask), want
    ):
        assert_close(got, wanted)


def test_the_joint_s_reference_counts_the_padding_s_gradient_and_needs_a_mask():
    f, g, lengths = torch.ones(1, 2, 1, requires_grad=True), torch.ones(1, 3, 1, requires_grad=True), torch.tensor([1])
    arguments = (f, g, torch.ones(1, 2, 3, 1), lengths, lengths, False, False)
    assert transducer_joint_reference(*arguments, False)[1].flatten().tolist() == [3, 3]
    with pytest.raises(NotImplementedError, match="probe_mask"):
        transducer_joint_reference(*arguments, True, 0.5)
