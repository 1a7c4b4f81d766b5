"""What a mixed-precision step costs the host besides forward and backward, and the calls of ours that it makes.

The parameters have BERT-base's number and tiny sizes, so that a GPU is never the limit.
"""

import collections
import gc
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

import apex
from apex import amp
from apex.optimizers import FusedAdam, FusedSGD
from benchmarks.harness.results import Results, record

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PACKAGE = str(Path(apex.__file__).parent)
RECIPES = {
    "O2, FusedAdam": ("O2", FusedAdam),
    "O1, FusedAdam": ("O1", FusedAdam),
    "O2, FusedSGD": ("O2", lambda params: FusedSGD(params, lr=0.01, momentum=0.9)),
    "O1, FusedSGD": ("O1", lambda params: FusedSGD(params, lr=0.01, momentum=0.9)),
    "bfloat16, master_weights": (None, lambda params: FusedAdam(params, master_weights=True)),
    "bfloat16, remainders": (None, lambda params: FusedAdam(params, store_param_remainders=True, clip_grad_norm=1.0)),
    "float32, FusedAdam": ("O0", FusedAdam),
}


def make_step(level, make, count):
    """Gradients are assigned, in the place of a backward pass. Returns the seconds spent in our code."""
    model = nn.ParameterList(torch.randn(64) for _ in range(count)).to(
        DEVICE, torch.float32 if level else torch.bfloat16
    )
    params, optimizer = list(model), make(model.parameters())
    amp.initialize(model, optimizer, enabled=level is not None, opt_level=level, verbosity=0)
    loss, source = torch.ones((), device=DEVICE), torch.randn(count, 64).to(params[0])

    def step():
        began = time.perf_counter()
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer):
            paused = time.perf_counter()
            for p, grad in zip(params, source.clone().unbind()):
                p.grad = grad.data
            began += time.perf_counter() - paused
        list(amp.master_params(optimizer))
        optimizer.step()
        return time.perf_counter() - began

    return step


def calls_of(step):
    """By file. A comprehension or a generator's resumption is not a call."""
    calls = collections.Counter()

    def count(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(PACKAGE) and not code.co_name.endswith(("comp>", "expr>")):
            seen.add(frame)

    seen = set()
    sys.setprofile(count)
    step()
    sys.setprofile(None)
    calls.update(frame.f_code.co_filename for frame in seen)
    return calls


def main(results: Results) -> None:
    gc.disable()
    for name, (level, make) in results.chosen(RECIPES).items():
        figures = {}
        for count in (2, 200):
            step = make_step(level, make, count)
            micros = statistics.median([step() for _ in range(400)][100:]) * 1e6
            calls = calls_of(step)
            figures[f"{count} tensors"] = {"host": round(micros, 1), "calls": calls.total(), "files": len(calls)}
        results.add(name, figures)


if __name__ == "__main__":
    record(main, DEVICE)
