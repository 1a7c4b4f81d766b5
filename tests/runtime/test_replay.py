import gc
import weakref
from unittest import mock

import pytest
import torch

from apex._runtime import replay
from apex._runtime.torch_private import without_function_modes
from apex.contrib.group_norm import GroupNorm
from apex.mlp import MLP
from apex.normalization import FusedLayerNorm
from support import assert_close


def test_the_body_runs_once_per_signature():
    runs = []

    @replay.replayed
    def function(x, y, factor):
        runs.append(x.shape)
        low, high = (x * factor).sub(y).split(1)
        return high, None, low

    x = torch.arange(6.0).view(2, 3)
    calls = [(x, x, 2), (x, -x, 2), (x + 1, x, 2), (x, -x, 3), (x.t().contiguous().t(), x, 2), (x.double(), x, 2)]
    for a, b, factor in calls:
        high, nothing, low = function(a, b, factor)
        assert nothing is None and torch.equal(torch.cat([low, high]), a * factor - b)
    assert len(runs) == len(calls) - 1


def test_what_could_not_be_replayed_is_refused():
    outsider = torch.ones(1)
    for body in (lambda x: x + outsider, lambda x: torch.cat([x, x]), lambda x: torch.neg(x, out=x)):
        with pytest.raises(RuntimeError, match="replayed function"):
            replay.replayed(body)(torch.ones(1))


def test_scripts_hold_no_tensor():
    function, x = replay.replayed(lambda x, key: x + 1), torch.ones(1)
    alive = [weakref.ref(x), weakref.ref(function(x, None))]
    del x
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_replay_frees_each_temporary_after_its_last_use():
    alive, counts = [], []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.cos:
                counts.append(sum(reference() is not None for reference in alive))
                alive.append(weakref.ref(result))
            return result

    function, x = replay.replayed(lambda x: torch.cos(torch.cos(torch.cos(torch.cos(x))))), torch.ones(3)
    with Watch():
        for _ in range(2):
            assert_close(function(x), x.cos().cos().cos().cos())
    assert counts == [0, 1, 1, 1] * 2


def test_nothing_is_recorded_where_modes_are_disabled():
    function, x = replay.replayed(lambda x: x + 1), torch.ones(1)
    with without_function_modes():
        assert [function(x).item(), function(-x).item()] == [2, 0]


def test_autocast_does_not_reach_a_script():
    function, x = replay.replayed(lambda x: torch.mm(x, x)), torch.ones(2, 2)
    for is_on in False, True, True:
        with torch.autocast("cpu", enabled=is_on):
            assert function(x).dtype == torch.float32


def test_a_replay_follows_new_values_and_alignments(kernel_device):
    norm = FusedLayerNorm(64).to(kernel_device, torch.float16)
    for offset in (0, 0, 1, 1, 8, 2):
        x = torch.randn(200, device=kernel_device).half()[offset : offset + 128].view(2, 64)
        assert_close(norm(x), torch.nn.functional.layer_norm(x.double(), (64,)))


def test_plain_recorded_and_replayed_calls_give_the_same_bits(kernel_device, monkeypatch):
    monkeypatch.setattr(replay, "PLAIN_CALLS", 1)
    layers = torch.nn.Sequential(FusedLayerNorm(24), MLP([24, 16, 8]), GroupNorm(2, 4, act="silu")).to(kernel_device)
    x = torch.randn(3, 4, 24, device=kernel_device, requires_grad=True)
    with mock.patch.object(replay, "_record", wraps=replay._record) as record:
        results, recorded = [], []
        for _ in range(3):
            y = layers(x)
            results.append([y, *torch.autograd.grad(y, [x, *layers.parameters()], y.detach().cos())])
            recorded.append(record.call_count)
    assert recorded == [0, 6, 6]
    assert all(torch.equal(*pair) for later in results[1:] for pair in zip(results[0], later))


def test_a_replay_allocates_as_the_operators_do(gpu):
    function = replay.replayed(lambda x: (torch.empty_like(x), x.new_empty((2, 0)), torch.empty(3, device=x.device)))
    x = torch.ones(4, 5, device=gpu).half().t()
    first, second = ([(t.shape, t.stride(), t.dtype, t.device) for t in function(x)] for _ in range(2))
    assert first == second
    with torch.inference_mode():
        assert all(t.is_inference() for _ in range(2) for t in function(x))
