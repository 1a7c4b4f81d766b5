import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._ops.attention import packed_flash, packed_twin
from apex._runtime.torch_private import operators as private_operators
from apex.contrib.fmha import FMHAFun
from apex.contrib.fmha.fmha import FMHA
from support import assert_close, no_host_sync, saved_tensors
from support.layers import DTYPES, assert_matches, attention, layouts, replayed

ROUNDINGS = 5  # probabilities and output, then the gradients of probabilities, scores and qkv
BAD_OFFSETS = [[1, 4, 6], [0, 5, 3], [0, 4, 9]]  # for 8 rows


def formula(qkv, offsets):
    out = qkv[:, 0] * 0
    for start, end in itertools.pairwise(offsets):
        for head in range(qkv.shape[2]):
            out[start:end, head] = attention(*qkv[start:end, :, head].unbind(1))
    return out


def as_tensor(offsets, device):
    return torch.tensor(offsets, dtype=torch.int32, device=device)


def config(hidden_size=16, heads=2, dropout=0.0):
    return SimpleNamespace(attention_probs_dropout_prob=dropout, num_attention_heads=heads, hidden_size=hidden_size)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.sampled_from([0, 2, 7, 7, 33]), max_size=5),
    surplus=st.sampled_from([0, 5]),
    head_dim=st.sampled_from([5, 16, 64]),
    bound=st.sampled_from([33, 512]),
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
)
def test_any_lengths_and_layout(device, lengths, surplus, head_dim, bound, dtype, layout):
    torch.manual_seed(0)
    offsets = [0, *itertools.accumulate(lengths)]
    qkv = torch.randn(offsets[-1] + surplus, 3, 2, head_dim).to(device, dtype)

    @torch.autocast(device.type, torch.bfloat16)
    def function(x):
        return FMHAFun.apply(x, as_tensor(offsets, device), 0.5, bound, False)

    assert assert_matches(function, lambda x: formula(x, offsets), [qkv], ROUNDINGS, layout).dtype == dtype


@pytest.fixture(params=["public", "padded", "twin around flash", "kernels around flash"])
def by_offsets(request, device, monkeypatch):
    """Each way of attending. On the CPU, a stand-in that writes NaN past the end takes the place of flash attention."""

    def forward(q, k, v, offsets, longest, dropout, scale):
        out, end = formula(torch.stack([q, k, v], 1).float(), offsets.tolist()).to(q.dtype), offsets[-1]
        out[end:] = torch.nan
        return out, q.new_zeros(q.shape[1], q.shape[0], dtype=torch.float32), *packed_flash._empty_random_state(q)

    def backward(grad, qkv, results, offsets, longest, dropout, scale):
        starts = offsets.tolist()
        found = torch.func.vjp(lambda x: formula(x, starts), qkv.float())[1](grad.float())[0].to(qkv.dtype)
        found[offsets[-1] :] = torch.nan
        return found.unbind(1)

    if device.type == "cpu":
        monkeypatch.setattr(private_operators, "packed_flash_forward", forward)
        monkeypatch.setattr(private_operators, "packed_flash_backward", backward)
    if request.param == "public":
        return lambda qkv, offsets, longest: FMHAFun.apply(qkv, offsets, 0.0, longest, True, False)
    if request.param == "kernels around flash":
        pytest.importorskip("triton")
        if device.type == "cpu" and torch.cuda.is_available():
            pytest.skip("the interpreter is off")
        monkeypatch.setenv("APEX_BACKEND", "triton")
        monkeypatch.setattr(packed_flash, "_engine", lambda qkv, dropout: "flash")
        return lambda qkv, offsets, longest: packed_flash.PACKED_ATTENTION(qkv, offsets, longest, 0.0, 0.25)
    engine = "padded" if request.param == "padded" else "flash"
    return lambda qkv, offsets, longest: packed_twin.attend_by_offsets(qkv, offsets, longest, 0.0, 0.25, engine)


def test_surplus_rows_are_zero_whatever_they_held(device, by_offsets):
    offsets = [0, 0, 5, 5, 12, 14, 14]
    qkv = torch.randn(160, 3, 3, 16, device=device).half()
    assert_matches(
        lambda x: by_offsets(x, as_tensor(offsets, device), 8), lambda x: formula(x, offsets), [qkv[:16]], ROUNDINGS
    )
    qkv[14:] = torch.nan
    out = by_offsets(qkv.requires_grad_(), as_tensor(offsets, device), 8)
    out.backward(torch.ones_like(out))
    for result in (out, qkv.grad):
        assert result.isfinite().all() and not result[14:].any()


@pytest.mark.parametrize("offsets", [*BAD_OFFSETS, [0, 1, 8]])
def test_bad_offsets_that_are_not_read_back_give_nan(request, device, by_offsets, offsets):
    if device.type == "cpu" and request.node.callspec.params["by_offsets"] == "public":
        pytest.skip("read on the host")
    assert by_offsets(torch.ones(8, 3, 1, 16, device=device).half(), as_tensor(offsets, device), 6).isnan().all()


def test_offsets_are_vetted_to_the_last_of_many(kernel_device):
    from apex._kernels.elementwise.packed_rows import vet_offsets

    given = torch.arange(1301, device=kernel_device)
    offsets, filler = vet_offsets(given, 1400, 1)
    assert offsets.tolist() == given.tolist() and filler == 0
    given[-1] += 1
    offsets, filler = vet_offsets(given, 1400, 1)
    assert not offsets.any() and filler.isnan()


@pytest.mark.parametrize(("offsets", "message"), list(zip(BAD_OFFSETS, ["starts at 1", "from 5 to 3", "only 8 rows"])))
def test_bad_offsets_on_the_host_raise(device, offsets, message):
    with pytest.raises(RuntimeError, match=message):
        FMHAFun.apply(torch.ones(8, 3, 1, 8, device=device), as_tensor(offsets, "cpu"), 0.0, 8, True)


def test_offsets_on_the_host_need_no_bound(device):
    qkv = torch.randn(9, 3, 2, 8, device=device)
    assert_close(FMHAFun.apply(qkv, torch.tensor([0, 2, 9]), 0.0, 1, True), formula(qkv.double(), [0, 2, 9]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("dropout", [0.5, 1.0])
def test_backward_drops_what_forward_dropped(device, dtype, dropout):
    # With equal scores and an identity for v, the output is the matrix of dropped probabilities.
    qkv = torch.zeros(64, 3, 4, 32)
    qkv[:, 2] = torch.eye(32).repeat(2, 1)[:, None]
    qkv = qkv.to(device, dtype).requires_grad_()
    out = FMHAFun.apply(qkv, as_tensor([0, 32, 64], device), dropout, 32, True)
    out.sum().backward()
    assert (out == 0).float().mean().item() == pytest.approx(dropout, abs=0.03)
    assert_close(out[out != 0], torch.full_like(out[out != 0], 1 / 16), 2)
    assert_close(qkv.grad[:, 2, :, 0], out.double().view(2, 32, 4, 32).sum(1).mT.flatten(0, 1), 2)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_long_sequences_in_linear_memory(device, dropout):
    qkv = torch.randn(1210, 3, 1, 8, device=device, requires_grad=True)
    _, saved = saved_tensors(lambda: FMHAFun.apply(qkv, as_tensor([0, 10, 1210], device), dropout, 1200, True))
    assert max(tensor.untyped_storage().nbytes() for tensor in saved) < 1200**2


def test_module_compiled_and_on_meta():
    module, qkv, offsets = FMHA(config()), torch.randn(12, 48), [0, 3, 3, 10]
    assert (module.h, module.d, list(module.parameters())) == (2, 8, [])
    for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        assert_matches(
            lambda x, run=run: run(x, as_tensor(offsets, "cpu"), 7),
            lambda x: formula(x.view(12, 3, 2, 8), offsets).flatten(1),
            [qkv],
        )
    assert module(qkv.to("meta"), as_tensor(offsets, "meta"), 7).shape == (12, 16)


def test_the_private_operators_take_our_arguments():
    qkv = torch.empty(12, 3, 2, 8, device="meta", dtype=torch.float16)
    offsets = as_tensor([0, 5, 12], "meta")
    results = private_operators.packed_flash_forward(*qkv.unbind(1), offsets, 7, 0.1, 0.3)
    gradients = private_operators.packed_flash_backward(results[0], qkv, list(results), offsets, 7, 0.1, 0.3)
    other = private_operators.packed_efficient_attention(*qkv.unbind(1), offsets, 7, 0.3)
    assert [tensor.shape for tensor in (results[0], *gradients, other)] == [(12, 2, 8)] * 5


def test_bad_input():
    qkv, offsets = torch.ones(4, 3, 2, 8), as_tensor([0, 4], "cpu")
    with pytest.raises(AssertionError, match="must divide"):
        FMHA(config(heads=3))
    with pytest.raises(RuntimeError, match=r"needs \(total, 48\)"):
        FMHA(config())(torch.ones(4, 47), offsets, 4)
    with pytest.raises(RuntimeError, match="qkv has shape"):
        FMHAFun.apply(qkv.transpose(1, 2), offsets, 0.0, 4, True)
    with pytest.raises(RuntimeError, match="needs int32"):
        FMHAFun.apply(qkv, offsets.float(), 0.0, 4, True)
    with pytest.raises(ValueError, match="p_dropout"):
        FMHAFun.apply(qkv, offsets, -0.1, 4, True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_no_host_sync_and_a_cuda_graph_that_obeys_new_lengths(gpu, dtype):
    qkv = torch.randn(700, 3, 2, 64, device=gpu, dtype=dtype, requires_grad=True)
    offsets, later = as_tensor([0, 100, 700], gpu), [0, 600, 650]

    def step():
        out = FMHAFun.apply(qkv, offsets, 0.0, 600, True)
        return out.detach(), torch.autograd.grad(out.sum(), qkv)[0]

    out, gradient = replayed(step, lambda: offsets.copy_(as_tensor(later, gpu)))
    with no_host_sync():
        again = step()
    assert_close(out, formula(qkv.detach().double(), later), ROUNDINGS)
    assert_close(gradient, again[1], ROUNDINGS)


@pytest.mark.huge
def test_over_two_billion_elements(gpu):
    from apex._kernels.elementwise.packed_rows import fill_surplus, pack_gradients

    total = 2**21 + 8
    part = torch.ones(total, 8, 128, device=gpu, dtype=torch.float16)
    offsets = as_tensor([0, total - 2], gpu)
    gradient = pack_gradients((part, part, part), offsets)
    fill_surplus(part, offsets, torch.zeros((), device=gpu))
    for result in (gradient, part):
        assert (result[-9:-2] == 1).all() and (result[:9] == 1).all() and not result[-2:].any()
