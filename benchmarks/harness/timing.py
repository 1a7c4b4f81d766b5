"""The one way in which an operation is timed."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks.harness.results import Figures, Results

BF16, FP16 = torch.bfloat16, torch.float16


def measure(call, rounds=7, calls=20):
    for _ in range(4):
        call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    loop, gpu, host = [], [], []
    for _ in range(rounds):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        loop.append((time.perf_counter() - began) / calls * 1e6)
    for _ in range(rounds):
        torch.cuda._sleep(int(min(loop) * 3 * 4e3) + 2_000_000)  # lets the host run ahead of the device
        start.record()
        began = time.perf_counter()
        for _ in range(3):
            call()
        host.append((time.perf_counter() - began) / 3 * 1e6)
        end.record()
        end.synchronize()
        gpu.append(start.elapsed_time(end) / 3 * 1e3)
    return {k: round(statistics.median(v), 1) for k, v in (("loop", loop), ("gpu", gpu), ("host", host))}


def alternately(
    steps: Mapping[str, Callable[[], Any]], turns: int, summary: Callable[..., float] = statistics.median, **counts: int
) -> Figures:
    """`measure` of each step in turn, several times over, since the host's speed drifts."""
    runs = [{name: measure(step, **counts) for name, step in steps.items()} for _ in range(turns)]
    return {name: {key: summary([run[name][key] for run in runs]) for key in runs[0][name]} for name in steps}


def copy_bandwidth(results: Results) -> float:
    """In bytes a microsecond, counting both the read and the write. The results' file gets it too."""
    source = randn(1 << 29)
    bandwidth = 2 * source.nbytes / measure(functools.partial(torch.empty_like(source).copy_, source))["gpu"]
    del source
    torch.cuda.empty_cache()  # other processes may need the room
    results.machine["copy_TB_s"] = round(bandwidth / 1e6, 2)
    return bandwidth


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def both_ways(function, x, *others, impl=None):
    """Forward and backward of `function(x)`, with gradients for `x` and `others`."""
    if impl == "compile":
        torch._dynamo.reset()
        function = torch.compile(function, dynamic=False)
    x.requires_grad_()
    grad = torch.randn_like(function(x))
    return lambda: torch.autograd.grad(function(x), (x, *others), grad)
