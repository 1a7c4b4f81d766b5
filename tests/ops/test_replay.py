import gc
import weakref

import pytest
import torch

from apex.normalization import FusedLayerNorm
from support import assert_close

replay = pytest.importorskip("apex._kernels.replay")


def test_the_body_runs_once_per_signature():
    runs = []

    @replay.replayed
    def function(x, y, factor):
        runs.append(x.shape)
        low, high = (x * factor).sub(y).split(1)
        return high, None, low

    x = torch.arange(6.0).view(2, 3)
    calls = [(x, x, 2), (x + 1, x.clone(), 2), (x, x, 3), (x.t().contiguous().t(), x, 2), (x.double(), x, 2)]
    for a, b, factor in calls:
        high, nothing, low = function(a, b, factor)
        assert nothing is None and torch.equal(torch.cat([low, high]), a * factor - b)
    assert len(runs) == len(calls) - 1


def test_what_could_not_be_replayed_is_refused():
    outsider = torch.ones(1)
    for body in (lambda x: x + outsider, lambda x: torch.cat([x, x]), lambda x: torch.neg(x, out=x)):
        with pytest.raises(RuntimeError, match="replayed function"):
            replay.replayed(body)(torch.ones(1))


def test_scripts_hold_no_tensor_and_stay_bounded():
    function, x = replay.replayed(lambda x, key: x + 1), torch.ones(1)
    alive = [weakref.ref(x), weakref.ref(function(x, None))]
    for key in range(replay.MOST_SIGNATURES + 5):
        function(x, key)
    del x
    gc.collect()
    assert [reference() for reference in alive] == [None, None]
    assert len(replay._all_scripts[-1]) <= replay.MOST_SIGNATURES


def test_a_replay_follows_new_values_and_alignments(kernel_device):
    norm = FusedLayerNorm(64).to(kernel_device, torch.float16)
    for offset in (0, 0, 1, 1, 8, 2):
        x = torch.randn(200, device=kernel_device).half()[offset : offset + 128].view(2, 64)
        assert_close(norm(x), torch.nn.functional.layer_norm(x.double(), (64,)))
