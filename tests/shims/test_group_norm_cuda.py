import pytest
import torch
import torch.nn.functional as F

import group_norm_cuda
from support import FLOATS, assert_close

LAST = torch.channels_last


def formula(x, groups, weight, bias, swish):
    rows = x.reshape(len(x), groups, -1)
    y = ((rows - rows.mean(2, keepdim=True)) / (rows.var(2, correction=0, keepdim=True) + 1e-3).sqrt()).view(x.shape)
    y = y * weight[:, None, None] + bias[:, None, None]
    return F.silu(y) if swish else y


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "groups", "swish", "layout"),
    [
        ((2, 12, 3, 5), 3, True, LAST),
        ((3, 10, 4, 2), 2, False, torch.contiguous_format),
        ((2, 16, 1, 1), 2, True, LAST),
    ],
)
def test_both_passes(device, dtype, shape, groups, swish, layout):
    x, dy = (torch.randn(shape).to(device, dtype, memory_format=layout) for _ in range(2))
    weight, bias = (torch.randn(shape[1], device=device, requires_grad=True) for _ in range(2))
    y, statistics = group_norm_cuda.forward(x, groups, weight, bias, 1e-3, group_norm_cuda.OnePass, swish)
    got = group_norm_cuda.backward(dy, statistics, x, groups, weight, bias, 1e-3, 2, with_swish=swish)

    exact = [tensor.detach().double().cpu().contiguous().requires_grad_() for tensor in (x, weight, bias)]
    want = formula(exact[0], groups, *exact[1:], swish)
    for result, wanted in zip((y, *got), (want, *torch.autograd.grad(want, exact, dy.double().cpu())), strict=True):
        assert_close(result, wanted, 2)
        assert not result.requires_grad
    assert [t.dtype for t in (y, *got, statistics)] == [dtype] * 2 + [torch.float32] * 3
    assert y.is_contiguous(memory_format=LAST) and statistics.shape == (2 * shape[0] * groups,)


def test_the_kernels_run_and_their_statistics_are_the_twin_s(kernel_device, launches, monkeypatch):
    x, weight = torch.randn(2, 8, 3, 3, device=kernel_device) + 2, torch.ones(8, device=kernel_device)
    y, statistics = group_norm_cuda.forward(x, 2, weight, weight, 1e-5, 1)
    in_forward = len(launches)
    group_norm_cuda.backward(y, statistics, x, 2, weight, weight, 1e-5, 1)
    assert 0 < in_forward < len(launches)
    monkeypatch.setenv("APEX_BACKEND", "torch")
    assert_close(group_norm_cuda.forward(x, 2, weight, weight, 1e-5, 1)[1], statistics)


def test_bad_input():
    x, weight = torch.ones(2, 4, 3, 3), torch.ones(4)
    with pytest.raises(RuntimeError, match=r"needs \(N, C, H, W\)"):
        group_norm_cuda.forward(x[0], 2, weight, weight, 1e-5, 1)
    with pytest.raises(RuntimeError, match="into 3 groups"):
        group_norm_cuda.forward(x, 3, weight, weight, 1e-5, 1)
    with pytest.raises(RuntimeError, match="statistics has shape"):
        group_norm_cuda.backward(x, torch.ones(4), x, 2, weight, weight, 1e-5, 1)
