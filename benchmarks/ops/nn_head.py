"""Linear cross entropy, forward and backward, beside its three bare products and its peers.

The time is that of a loop, since ours waits once for the device. Memory is the peak beyond the gradients.
"""

import statistics
import time

import torch
import torch.nn.functional as F

from apex.nn.functional import linear_cross_entropy
from benchmarks.harness.results import Figures, Results, attempt, record
from benchmarks.harness.timing import randn

# tokens, features, classes, and the percentage of tokens that are ignored
CASES = [
    *[(tokens, 2048, 128256, 0) for tokens in (512, 2048, 8192, 65536)],
    (8192, 2048, 128256, 85),
    *[(tokens, 768, 50257, 0) for tokens in (512, 16384)],
    (8192, 1024, 151936, 0),
    (8192, 4096, 32000, 0),
]


def plain(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float(), target)


def liger():
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda x, weight, target: loss(weight, x, target)


def pytorchs():
    options = torch.nn.LinearCrossEntropyOptions()
    return lambda *tensors: F.linear_cross_entropy(*tensors, options=options)


LOSSES = {
    "apex": lambda: linear_cross_entropy,
    "eager": lambda: plain,
    "compile": lambda: torch.compile(plain, dynamic=False),
    "liger": liger,
} | ({"pytorch": pytorchs} if hasattr(torch.nn, "LinearCrossEntropyOptions") else {})


def step_of(name, x, weight, target):
    if name != "products":
        loss = LOSSES[name]()
        return lambda: torch.autograd.grad(loss(x, weight, target), (x, weight))
    x, weight = x.detach(), F.pad(weight.detach(), (0, 0, 0, -len(weight) % 64))
    return lambda: ((logits := x @ weight.T) @ weight, logits.T @ x)


def measure(step):
    """Milliseconds, and GiB."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    extra = -sum(gradient.nbytes for gradient in step()) + torch.cuda.max_memory_allocated() - before
    times, calls = [], 1
    for _ in range(4):  # the first finds how many calls take long enough for the card to reach its power limit
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / calls)
        calls = max(1, round(0.12 / times[-1]))
    return statistics.median(times[1:]) * 1e3, extra / 2**30


def problem(tokens, features, classes, ignored):
    target = torch.randint(classes, (tokens,), device="cuda")
    target[torch.rand(tokens, device="cuda") < ignored / 100] = -100
    return randn(tokens, features).requires_grad_(), (randn(classes, features) * 0.02).requires_grad_(), target


def timed(impl: str, *tensors: torch.Tensor) -> Figures:
    milliseconds, gib = measure(step_of(impl, *tensors))
    return {"ms": round(milliseconds, 3), "extra_GiB": round(gib, 3)}


def main(results: Results, impls: list[str]) -> None:
    cases = {"{} {} {}".format(*case) + f", {case[3]}% ignored" * bool(case[3]): case for case in CASES}
    for name, case in results.chosen(cases).items():
        tensors, figures = problem(*case), {}
        torch.compiler.reset()
        for impl in impls:
            if found := attempt(timed, impl, *tensors, is_peer=impl != "apex"):
                figures[impl] = found
            torch.cuda.empty_cache()
        results.add(name, figures)


if __name__ == "__main__":
    record(main, peers=["liger-kernel"], impls=["products", *LOSSES])
