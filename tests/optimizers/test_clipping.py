import copy
import math

import pytest
import torch

from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedSGD
from apex.parallel.LARC import LARC
from support import FLOATS, assert_close, no_host_sync
from support.optimizers import are_equal, copies, fill_grads, make_params


@pytest.mark.parametrize("norm_type", [2, "inf", 1, 3.0])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_clipping(norm_type, dtype, device):
    params = make_params(device, dtype, [(0,), (9001,), (3, 4)]) + make_params(device)
    fill_grads(params)
    params[1].grad *= 3000  # its norm is beyond float16
    exact = [p.grad.double().clone() for p in params]
    want = torch.linalg.vector_norm(torch.cat([g.flatten() for g in exact]), float(norm_type))
    norm = clip_grad_norm_(params, 5000.0, norm_type)
    assert norm.dtype == torch.promote_types(dtype, torch.float32)
    assert_close(norm, want, dtype=torch.float32)
    for p, g in zip(params, exact):
        assert_close(
            p.grad, g * 5000 / (want + 1e-6), dtype=max(p.dtype, torch.float32, key=lambda d: torch.finfo(d).eps)
        )


def test_a_long_sum_keeps_its_digits_on_the_cpu():
    p = torch.empty(20_000_001, requires_grad=True)
    p.grad = torch.full_like(p, 0.1)
    assert_close(clip_grad_norm_(p, 1e9), torch.tensor(0.1 * math.sqrt(p.numel())))


@pytest.mark.parametrize("norm_type", [2, "inf"])
def test_nan_reaches_the_norm_and_raises_before_scaling(norm_type, device):
    params = make_params(device)
    fill_grads(params)
    params[1].grad[3] = math.nan
    before = params[0].grad.clone()
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 0.1, norm_type, error_if_nonfinite=True)
    assert torch.equal(params[0].grad, before)
    assert clip_grad_norm_(params, 0.1, norm_type).isnan()


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_(make_params("cpu"), -1.0)


def test_larc_takes_a_closure_a_scheduler_and_copies(device):
    params = make_params(device)
    optimizer = LARC(FusedSGD(params, lr=0.1, weight_decay=0.2), clip=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    other = copy.deepcopy(optimizer)
    assert optimizer.step(lambda: fill_grads(params, 0) or 7) == 7
    fill_grads(other.param_groups[0]["params"], 0)
    other.step()
    assert are_equal(params, other.param_groups[0]["params"])
    scheduler.step()
    optimizer.zero_grad(set_to_none=True)
    assert (optimizer.optim.param_groups[0]["lr"], params[0].grad) == (0.05, None)


def test_larc_restores_the_decay_and_changes_nothing_after_an_error():
    params = make_params("cpu")
    optimizer = LARC(FusedSGD([{"params": params[:2]}, {"params": params[2:]}], lr=0.1, weight_decay=0.2))
    fill_grads(params)
    params[2].grad, before = params[2].grad.to_sparse(), copies([params[0].grad])
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.2, 0.2]
    assert are_equal([params[0].grad], before)


def test_neither_waits_for_the_gpu(gpu):
    params = make_params(gpu) + make_params(gpu, torch.float16)
    fill_grads(params)
    before = copies(params)
    with no_host_sync():
        clip_grad_norm_(params, 1.0)
        LARC(FusedSGD(params, lr=0.1)).step()
    assert not are_equal(params, before)
