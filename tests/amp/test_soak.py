"""A long run with overflows and ever new batch shapes: memory and our caches stay flat."""

import gc
import math
import mmap
import random
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from apex import amp
from apex._mixed_precision import reports
from apex._ops.multi_tensor import engine
from apex._ops.multi_tensor.layout import Bucket
from apex._runtime import signatures
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.mlp import MLP
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedAdam
from support.amp import backward

WORDS, WIDTH, OVERFLOW_EVERY = 96, 64, 50
MIB = 2**20


def soak(device, level, rounds, steps, longest):
    """Yields each round's loss and its peaks. A round starts with the largest batch, and goes on with random ones."""
    layers = [nn.Embedding(WORDS, WIDTH), FusedLayerNorm(WIDTH), MLP([WIDTH] * 3), FusedRMSNorm(WIDTH)]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, WORDS)).to(device)
    model, optimizer = amp.initialize(model, FusedAdam(model.parameters()), opt_level=level, verbosity=0)
    scaler, lengths = amp._amp_state.loss_scalers[0], random.Random(0)
    scaler._loss_scale, scaler._scale_seq_len = 128.0, OVERFLOW_EVERY - 1  # it grows as often as it shrinks
    for _ in range(rounds):
        peaks = {}
        for step in range(steps):
            tokens = torch.randint(1, WORDS, (lengths.randint(1, longest) if step else longest,), device=device)
            loss = SoftmaxCrossEntropyLoss.apply(model(tokens), tokens, 0.1, 0, True).mean()
            optimizer.zero_grad()
            backward(loss * (torch.inf if step % OVERFLOW_EVERY == 7 else 1.0), optimizer)
            clip_grad_norm_(amp.master_params(optimizer), 1.0)
            optimizer.step()
            peaks = {name: max(size, peaks.get(name, 0)) for name, size in bounded_caches().items()}
        loss, tokens = loss.item(), None  # the last batch has a size of its own
        yield loss, peaks | at_rest(device)
    skipped = rounds * steps // OVERFLOW_EVERY
    assert optimizer.state_dict()["param_groups"][0]["step"] == rounds * steps - skipped


def bounded_caches():
    return {"signatures": max(memory.size for memory in signatures.memories)}


def at_rest(device):
    """Sizes at the end of a round. The caches that start afresh whenever they are full are emptied for it."""
    reports.deliver()
    objects = gc.get_objects()
    tables = [table for item in objects if type(item) is Bucket for table in item.cache.values() if type(table) is dict]
    addresses = [table["addresses"] for table in tables if "addresses" in table]
    launchers = [item for item in objects if type(item).__qualname__ == "Bound" and hasattr(item, "_compiled")]
    sizes = {
        "address tables": max(map(len, addresses), default=0),
        "kernels": len({id(form.kernel) for launcher in launchers for form in launcher._compiled.values()}),
        "layouts": len(engine.LAYOUTS),
    }
    del objects
    signatures.forget_all()
    for cache in addresses:
        cache.clear()
    sys._clear_type_cache()  # Python's own, which slowly fills with 4096 names of attributes
    gc.collect()
    sizes["tensors"] = sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())
    sizes["Python blocks"] = sys.getallocatedblocks()
    if device.type == "cuda":
        sizes["resident"] = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        sizes["allocated"], sizes["reserved"] = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    return sizes


def assert_flat(rounds, allowed_growth):
    """Over all rounds after the second, by which time everything has been compiled and loaded."""
    losses, sizes = zip(*rounds)
    print(*rounds, sep="\n")
    assert losses[-1] < math.log(WORDS) / 2
    growth = {name: max(later[name] for later in sizes[2:]) - sizes[1][name] for name in allowed_growth}
    assert {name: grown for name, grown in growth.items() if grown > allowed_growth[name]} == {}
    assert max(size["signatures"] for size in sizes) == signatures.MOST_SIGNATURES
    return sizes


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_5000_steps(level, gpu):
    rounds = list(soak(gpu, level, rounds=5, steps=1000, longest=8192))
    # Less than one block a step. cuBLAS remembers its choice for each new shape, and PyTorch reserves whole segments.
    memory = {"Python blocks": 3000, "resident": 32 * MIB, "allocated": 0, "reserved": 20 * MIB}
    sizes = assert_flat(rounds, {"tensors": 0, "layouts": 0, "kernels": 0, **memory})
    assert max(size["address tables"] for size in sizes) <= 1024


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_short_run_on_the_cpu(level, monkeypatch):
    monkeypatch.setattr(signatures, "MOST_SIGNATURES", 16)
    rounds = list(soak(torch.device("cpu"), level, rounds=4, steps=100, longest=32))
    assert_flat(rounds, {"tensors": 0, "layouts": 0, "Python blocks": 200})
