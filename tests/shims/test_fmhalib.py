import itertools

import pytest
import torch

import fmhalib
from apex._ops.attention import packed_flash
from apex._runtime.torch_private import operators as private_operators
from support import assert_close, no_host_sync
from support.layers import DTYPES, assert_matches, attention, replayed

ROUNDINGS = 5  # probabilities and output, then the gradients of probabilities, scores and qkv


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, qkv, offsets, dropout, is_training):
        out, record = fmhalib.fwd(qkv, offsets, dropout, 512, is_training, False, True, None)
        ctx.dropout = dropout
        ctx.save_for_backward(qkv, record, offsets)
        return out

    @staticmethod
    def backward(ctx, dout):
        return fmhalib.bwd(dout, *ctx.saved_tensors, ctx.dropout, 512, True)[0], None, None, None


def formula(qkv, offsets, kept=None):
    """`kept` is (total, heads, longest): what each probability is multiplied by."""
    out = qkv[:, 0] * 0
    for (start, end), head in itertools.product(itertools.pairwise(offsets), range(qkv.shape[2])):
        q, k, v = qkv[start:end, :, head].unbind(1)
        probabilities = attention(q, k, torch.eye(end - start, dtype=qkv.dtype, device=qkv.device))
        out[start:end, head] = (probabilities * (1 if kept is None else kept[start:end, head, : end - start])) @ v
    return out


def as_tensor(offsets, device):
    return torch.tensor(offsets, dtype=torch.int32, device=device)


@pytest.fixture(params=["own engine", "stand-in for flash"])
def engine(request, device, monkeypatch):
    """The stand-in uses all that it is handed back, and writes NaN past the end."""
    if request.param == "own engine":
        return
    if device.type != "cpu":
        pytest.skip("has the real one")

    def attend(qkv, offsets, longest, dropout, seed, position):
        generator = torch.Generator().manual_seed(int(seed.long().sum() + position.long()) if dropout else 0)
        kept = (torch.rand(len(qkv), qkv.shape[2], longest, generator=generator) >= dropout) / (1 - dropout)
        return formula(qkv.float(), offsets.tolist(), kept).to(qkv.dtype)

    def forward(q, k, v, offsets, longest, dropout, scale):
        random = [torch.randint(2**40, shape).to(torch.uint64) for shape in ((2,), ())]
        out = attend(torch.stack([q, k, v], 1), offsets, longest, dropout, *random)
        out[offsets[-1] :] = torch.nan
        return out, q[..., 0].T.float().contiguous(), *random

    def backward(grad, qkv, results, offsets, longest, dropout, scale):
        out, lse, *random = results
        with torch.enable_grad():
            again = attend(leaf := qkv.detach().requires_grad_(), offsets, longest, dropout, *random)
        assert torch.equal(out, again) and torch.equal(lse, qkv[:, 0, :, 0].T.float())
        (found,) = torch.autograd.grad(again, leaf, grad)
        return found.index_fill(0, torch.arange(offsets[-1], len(qkv)), torch.nan).unbind(1)

    monkeypatch.setattr(private_operators, "packed_flash_forward", forward)
    monkeypatch.setattr(private_operators, "packed_flash_backward", backward)
    monkeypatch.setattr(packed_flash, "_engine", lambda qkv, _: "flash" if qkv.dtype == torch.float16 else "padded")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("offsets", "layout"), [([0, 0, 5, 12, 14], "contiguous"), ([0, 17], "sliced"), ([0], "offset")]
)
def test_both_passes_without_dropout(device, engine, dtype, offsets, layout):
    qkv, given = torch.randn(17, 3, 3, 16).to(device, dtype), as_tensor(offsets, device)
    # Backward is told of the dropout, but not that forward did without.
    function = torch.autocast(device.type, torch.bfloat16)(lambda x: ByHand.apply(x, given, 0.5, False))
    assert (
        assert_matches(
            function, lambda x: formula(x, offsets) if offsets[-1] else x[:, 0] * 0, [qkv], ROUNDINGS, layout
        ).dtype
        == dtype
    )


def test_an_odd_head_size_and_offsets_on_the_host(device):
    qkv, offsets = torch.randn(9, 3, 2, 5, device=device).half(), [0, 2, 9]
    given = as_tensor(offsets, "cpu")
    assert_matches(lambda x: ByHand.apply(x, given, 0.0, True), lambda x: formula(x, offsets), [qkv], ROUNDINGS)


def revealing(device, dtype):
    """Two sequences of 32. With an identity for v, the output is the matrix of dropped probabilities."""
    qkv = torch.randn(64, 3, 2, 32) / 2
    qkv[:, 2] = torch.eye(32).repeat(2, 1)[:, None]
    return qkv.to(device, dtype), as_tensor([0, 32, 64], device), torch.randn(64, 2, 32).to(device, dtype)


def assert_has_one_mask(qkv, dout, out, dqkv):
    exact, kept = qkv.double().cpu().requires_grad_(), (out != 0).cpu() * 2
    assert kept.double().mean().item() == pytest.approx(1, abs=0.08)  # five standard deviations
    want = formula(exact, [0, 32, 64], kept)
    assert_close(out, want, ROUNDINGS)
    assert_close(dqkv, torch.autograd.grad(want, exact, dout.double().cpu())[0], ROUNDINGS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_record_fixes_its_own_mask_and_backward_changes_nothing(device, engine, dtype):
    qkv, offsets, dout = revealing(device, dtype)
    calls = [fmhalib.fwd_nl(qkv, offsets, 0.5, 512, True, *hints, None) for hints in ((), (False,), (True, False))]
    assert not torch.equal(calls[0][0], calls[1][0])
    state = (generator := torch.cuda.default_generators[0] if qkv.is_cuda else torch.default_generator).get_state()
    for out, record in (calls[1], calls[0], calls[2], calls[0]):
        copy = record.clone()
        dqkv, _, _ = fmhalib.bwd_nl(dout, qkv, copy, offsets, 0.5, 512)
        assert_has_one_mask(qkv, dout, out, dqkv)
        assert torch.equal(copy, record)
    assert torch.equal(generator.get_state(), state)


def test_a_generator_of_the_caller_s(device, engine):
    qkv, offsets, dout = revealing(device, torch.float16)
    generator = torch.Generator(device).manual_seed(1)
    first, second = (fmhalib.fwd(qkv, offsets, 0.5, 32, True, generator) for _ in range(2))
    again = fmhalib.fwd(qkv, offsets, 0.5, 32, True, generator.manual_seed(1))
    assert torch.equal(first[0], again[0]) and not torch.equal(first[0], second[0])
    assert_has_one_mask(qkv, dout, second[0], fmhalib.bwd(dout, qkv, second[1], offsets, 0.5, 32)[0])


def test_the_record_does_not_grow_with_the_square_of_the_length(device):
    qkv = torch.randn(1200, 3, 1, 8, device=device).half()
    assert fmhalib.fwd(qkv, as_tensor([0, 1200], device), 0.1, 1200, True, None)[1].nbytes < qkv.nbytes


def test_bad_input(device, engine):
    qkv, offsets, dout = revealing(device, torch.float16)
    record = fmhalib.fwd(qkv, offsets, 0.0, 32, True, None)[1]
    with pytest.raises(TypeError, match="generator or None"):
        fmhalib.fwd(qkv, offsets, 0.0, 32, True, False)
    with pytest.raises(RuntimeError, match="dout has shape"):
        fmhalib.bwd(dout[1:], qkv, record, offsets, 0.0, 32)
    with pytest.raises(RuntimeError, match="not the one that fwd returned"):
        fmhalib.bwd(dout, qkv, dout, offsets, 0.0, 32)


def test_our_kernels_run_and_the_host_never_waits(gpu, launches):
    qkv, offsets, dout = revealing(gpu, torch.float16)

    def step():
        return fmhalib.bwd(dout, qkv, fmhalib.fwd(qkv, offsets, 0.5, 512, True, None)[1], offsets, 0.5, 512)

    step()
    with no_host_sync():
        step()
    assert {"_vet_offsets", "_fill_surplus", "_pack_gradients"} <= set(launches)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_dropout_in_a_cuda_graph(gpu, backend, monkeypatch):
    monkeypatch.setenv("APEX_BACKEND", backend)
    qkv, offsets, dout = revealing(gpu, torch.float16)

    def step():
        calls = [fmhalib.fwd(qkv, offsets, 0.5, 512, True, False, False, None) for _ in range(2)]
        return [(out, fmhalib.bwd(dout, qkv, record, offsets, 0.5, 512, False)[0]) for out, record in calls]

    first, second = replayed(step, lambda: (qkv[:, 0].neg_(), torch.cuda.manual_seed(5)))
    assert not torch.equal(first[0], second[0])
    for out, dqkv in (first, second):
        assert_has_one_mask(qkv, dout, out, dqkv)


def test_dropout_without_flash_attention_is_refused_in_a_cuda_graph(monkeypatch):
    monkeypatch.setattr("apex._ops.attention.packed_by_hand.is_capturing", lambda device: True)
    qkv, offsets, _ = revealing("cpu", torch.float32)
    with pytest.raises(RuntimeError, match="float16 or bfloat16"):
        fmhalib.fwd(qkv, offsets, 0.5, 32, True, None)
