"""The one way in which an operation is timed."""

import statistics
import time

import torch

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
