"""The engine, through the functions of amp_C and its siblings."""

import gc
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import amp_C
import apex_C
import fused_adam_cuda
from apex._ops.multi_tensor.engine import LAYOUTS as CACHE
from apex._runtime.signatures import metadata_guard
from support import FLOATS, assert_close, no_host_sync
from support.optimizers import LAYOUTS, are_equal, canaries_are_alive, copies, laid_out

side = st.tuples(st.sampled_from(FLOATS), st.sampled_from(LAYOUTS))
rows = st.lists(st.tuples(st.sampled_from([(), (0,), (5,), (16,), (3, 7), (2, 4, 3), (8200,)]), side, side), max_size=6)


def new_flag(device, value=0):
    return torch.full((1,), value, dtype=torch.int32, device=device)


@given(rows=rows)
def test_scaling_and_norms_of_any_lists(device, rows):
    x, out = (
        [laid_out(torch.randn(row[0]).to(device, row[i][0]), row[i][1]) for row in rows] for i in (1, 2)
    )  # fmt: skip
    flag = new_flag(device)
    total, each = amp_C.multi_tensor_l2norm_scale(0, flag, [x, out], 0.3, True)
    want = torch.tensor([t.double().norm() for t in x], dtype=torch.float64)
    assert_close(each, want)
    assert_close(total, want.norm().reshape(1))
    assert (flag.item(), total.device) == (0, device)
    for source, target in zip(x, out):
        assert_close(target, source.double() * 0.3)
        assert canaries_are_alive(target)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("where", [0, 4096, 5002])
def test_float16_is_scaled_in_float32_and_checked_to_the_last_element(value, where, device):
    x, out = [torch.full((5003,), 60000.0, device=device).half()], [torch.empty(5003, device=device)]
    flag = new_flag(device).view(1, 1)
    amp_C.multi_tensor_scale(0, flag, [x, out], 4.0)
    assert (flag.item(), out[0].min().item()) == (0, 240000.0)
    x[0][where] = value
    amp_C.multi_tensor_scale(0, flag, [x, out], 4.0)
    assert flag.item() == 1


def test_large_finite_values_set_no_flag(device):
    x, flag = [torch.full((64,), 3e38, device=device)], new_flag(device)
    amp_C.multi_tensor_scale(0, flag, [x, x], 0.5)
    assert flag.item() == 0


def test_different_shapes_pair_in_memory_order(device):
    image = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    flat = torch.empty(120, device=device)
    amp_C.multi_tensor_scale(0, new_flag(device), [[image], [flat]], 1.0)
    assert torch.equal(flat, image.permute(0, 2, 3, 1).flatten())


@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
def test_writes_are_invisible_to_autograd(layout, device):
    x = laid_out(torch.ones(4, device=device), layout).requires_grad_()
    loss = x.square().sum()
    amp_C.multi_tensor_scale(0, new_flag(device), [[x], [x]], 2.0)
    loss.backward()
    assert x.grad.tolist() == [4.0] * 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t[:2], r"has shape \(2,\)"),
        (lambda t: t.long(), "has dtype torch.int64"),
        (lambda t: t.to_sparse(), "is sparse"),
        (lambda t: t.to("meta"), "is on meta"),
        (lambda t: t[:1].expand(3), "is expanded"),
        (lambda t: None, "not a tensor"),
    ],
)
def test_a_bad_last_entry_changes_nothing(spoil, message, device):
    x, out = ([torch.full((3,), value, device=device) for _ in range(2)] for value in (1.0, 0.0))
    amp_C.multi_tensor_scale(0, new_flag(device), [x, copies(out)], 1.0)  # a layout to be mistaken for
    with pytest.raises((RuntimeError, TypeError), match=message):
        amp_C.multi_tensor_scale(0, new_flag(device), [x, [out[0], spoil(out[1])]], 1.0)
    assert out[0].count_nonzero() == 0


def test_freed_storage_is_refused(kernel_device):
    x = torch.ones(8, device=kernel_device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        amp_C.multi_tensor_l2norm(0, new_flag(kernel_device), [[x]])


def test_per_tensor_arguments_must_fit(device):
    x, short = [torch.ones(3, device=device)] * 2, torch.ones(1, device=device)
    with pytest.raises(RuntimeError, match="1 entries for 2 tensors"):
        amp_C.multi_tensor_lamb_stage2_cuda(0, new_flag(device), [x, x], short, short, 0.1)


def test_per_tensor_arguments_follow_mixed_dtypes(device):
    p = [torch.zeros(3, device=device, dtype=dtype) for dtype in (torch.float16, torch.float32, torch.float16)]
    ratios = torch.tensor([1.0, 2.0, 3.0], device=device)
    updates = [torch.ones_like(t) for t in p]
    amp_C.multi_tensor_lamb_stage2_cuda(0, new_flag(device), [p, updates], ratios, torch.ones_like(ratios), 1.0)
    assert [t[0].item() for t in p] == [-1, -2, -3]


def test_empty_lists_are_harmless(device):
    flag = new_flag(device)
    amp_C.multi_tensor_adam(0, flag, [[]] * 4, 0.1, 0.9, 0.9, 1e-8, 1, 1, 1, 0.0)
    amp_C.multi_tensor_lamb(0, flag, [[]] * 4, 0.1, 0.9, 0.9, 1e-8, 1, 1, 0.0, 1, 1, 1.0, 1.0)
    amp_C.multi_tensor_novograd(0, flag, [[]] * 3, flag[:0].float(), 0.1, 0.9, 0.9, 1e-8, 1, 1, 0.0, 1, 1, 2)
    assert [norm.tolist() for norm in amp_C.multi_tensor_l2norm(0, flag, [[]], True)] == [[0.0], []]


def test_lamb_mp_leaves_parameters_alone_when_a_norm_is_not_finite(device):
    lists = [[torch.ones(4, device=device) for _ in range(2)] for _ in range(4)]
    lists[0][1][0], flag, one = math.inf, new_flag(device), torch.ones(1, device=device)
    amp_C.multi_tensor_lamb_mp(0, flag, lists, one, 0.9, 0.9, 1e-6, flag + 1, 1, 0.1, 1, 1, one, one, False, one, one)
    assert (flag.item(), torch.cat(lists[1]).tolist()) == (1, [1.0] * 8)


def test_e5m2_round_trip_and_ties(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    values, back, no_flag = torch.empty(256, device=device), torch.empty_like(codes), new_flag(device)[:0]
    fused_adam_cuda.maybe_cast(no_flag, codes, values)
    torch.testing.assert_close(values, codes.view(torch.float8_e5m2).float(), rtol=0, atol=0, equal_nan=True)
    fused_adam_cuda.maybe_cast(no_flag, values, back)
    assert torch.equal(back[~values.isnan()], codes[~values.isnan()])
    fused_adam_cuda.maybe_cast(no_flag, torch.tensor([1.125, -1.125], device=device), back[:2])
    assert back[:2].view(torch.float8_e5m2).float().tolist() == [1.25, -1.25]


def test_unflatten_keeps_the_shape_of_empty_tensors():
    tensors = [torch.ones(2, 0), torch.ones(()), torch.ones(2, 3)]
    assert are_equal(apex_C.unflatten(apex_C.flatten(tensors), tensors), tensors)


def test_the_guard_sees_every_change_of_metadata():
    x = torch.ones(3, 3)
    guard = metadata_guard([x])
    assert guard(x.clone())
    assert not any(map(guard, [x.t(), x.half(), x[:2], x.view(9), x.to("meta"), x.to_sparse(), None]))


def test_caches_hold_no_tensor_and_stay_bounded(device):
    x = torch.ones(5, device=device)
    amp_C.multi_tensor_l2norm(0, new_flag(device), [[x]])
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    for size in range(CACHE.BUDGET // CACHE.LEAST_COST + 50):
        amp_C.multi_tensor_scale(0, None, [[torch.empty(size, 0, device=device)]] * 2, 1.0)
    assert len(CACHE) == CACHE.BUDGET // CACHE.LEAST_COST


def test_lists_that_span_the_cpu_and_a_gpu(gpu):
    x, flag = [torch.full((4,), 2.0, device=gpu), torch.ones(9)], new_flag(gpu)
    assert [norm.tolist() for norm in amp_C.multi_tensor_l2norm(0, flag, [x], True)] == [[5.0], [4.0, 3.0]]
    x[1][0] = math.inf
    amp_C.multi_tensor_scale(0, flag, [x, x], torch.tensor(2.0, device=gpu))
    assert (flag.item(), x[0][0].item(), x[1][1].item()) == (1, 4.0, 2.0)


def test_moving_addresses_while_the_gpu_lags_behind(gpu):
    lists, flag = [[torch.ones(64, device=gpu) for _ in range(40)] for _ in range(60)], new_flag(gpu)
    amp_C.multi_tensor_scale(0, flag, [lists[0]] * 2, 1.0)
    torch.cuda._sleep(200_000_000)
    with no_host_sync():
        for factor, x in enumerate(lists):
            amp_C.multi_tensor_scale(0, flag, [x, x], factor)
    assert [torch.cat(x).unique().tolist() for x in lists] == [[factor] for factor in range(60)]
