"""Linear cross entropy, forward and backward, beside its three bare products and its peers.

    python -m benchmarks.ops.nn_head [REGEX] [--with apex,compile,...]

The time is that of a loop, since ours waits once for the device. Memory is the peak beyond the gradients.
"""

import argparse
import re
import statistics
import time

import torch
import torch.nn.functional as F

from apex.nn.functional import linear_cross_entropy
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
    "pytorch": pytorchs,
}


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regex", nargs="?", default="")
    parser.add_argument("--with", dest="names", default=",".join(["products", *LOSSES]))
    options = parser.parse_args()
    for case in CASES:
        if re.search(options.regex, line := " ".join(map(str, case))):
            tensors = problem(*case)
            torch.compiler.reset()
            for name in options.names.split(","):
                try:
                    line += " | {} {:.2f} ms {:.2f} GiB".format(name, *measure(step_of(name, *tensors)))
                except (torch.OutOfMemoryError, ImportError, AttributeError) as error:
                    line += f" | {name}: {type(error).__name__}"
                torch.cuda.empty_cache()
            print(line, flush=True)
