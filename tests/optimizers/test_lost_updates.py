"""The warning about updates that are too small for 16-bit weights."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

from apex._mixed_precision import reports
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from support import no_host_sync

BF16 = torch.bfloat16


def warnings_of(make, device, dtype=BF16, rate=lambda step: 1e-5, gradient=torch.randn_like, steps=10):
    """With weights of the size that language models have, and a norm's, which loses nearly any update."""
    params = [nn.Parameter(values.to(device, dtype)) for values in (torch.ones(64), torch.randn(64, 64) * 0.02)]
    optimizer = make(params)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with no_host_sync() if device.type == "cuda" else contextlib.nullcontext():
            for step in range(steps):
                optimizer.param_groups[0]["lr"] = rate(step)
                optimizer.zero_grad()
                for p in params:
                    p.grad = gradient(p)
                optimizer.step()
        reports.deliver()
    return [str(warning.message) for warning in caught if "updates" in str(warning.message)]


@pytest.fixture
def anywhere():
    """Not the interpreter, which truncates, and so moves half of all weights."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("make", "dtype", "fix"),
    [
        (FusedAdam, BF16, "store_param_remainders=True"),
        (lambda params: FusedAdam(params, capturable=True, clip_grad_norm=1.0), BF16, "master_weights=True"),
        (FusedLAMB, BF16, "stochastic_rounding=True"),
        (lambda params: FusedSGD(params, lr=1.0), torch.float16, "master weights"),
    ],
)
def test_one_warning_names_the_fix(make, dtype, fix, anywhere):
    (message,) = warnings_of(make, anywhere, dtype, rate=lambda step: 2e-6, steps=40)
    assert "is losing" in message and fix in message


@pytest.mark.parametrize("option", ["master_weights", "store_param_remainders", "stochastic_rounding"])
def test_none_where_small_updates_are_kept(option, anywhere):
    assert warnings_of(lambda params: FusedAdam(params, **{option: True}), anywhere) == []


@pytest.mark.parametrize(
    "case",
    [
        {"dtype": torch.float32},
        {"rate": lambda step: 1e-3},
        {"rate": lambda step: 0.0},
        {"rate": lambda step: 1e-6 * (step + 1)},
        {"gradient": torch.zeros_like},
        {"gradient": lambda p: torch.full_like(p, torch.inf)},
    ],
    ids=["float32", "large steps", "no rate", "warm-up", "no gradient", "skipped"],
)
def test_none_while_nothing_is_really_lost(case, anywhere):
    assert warnings_of(lambda params: FusedAdam(params, clip_grad_norm=100.0), anywhere, **case) == []


@pytest.mark.parametrize(("options", "count"), [({"store_params": False}, 1), ({"dtype": BF16}, 1), ({}, 0)])
def test_the_sharded_adam(options, count, anywhere, one_rank):
    assert len(warnings_of(lambda params: DistributedFusedAdam(params, capturable=True, **options), anywhere)) == count


def test_a_rate_that_has_decayed_is_noticed(anywhere):
    assert len(warnings_of(FusedAdam, anywhere, rate=lambda step: 1e-3 if step < 20 else 1e-5, steps=40)) == 1
