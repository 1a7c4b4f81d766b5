"""Timing whole steps of a workload under a recipe.

Each run has a process of its own, since Liger patches transformers for good, and since cuDNN would keep its plans for
the next run. The processes compile side by side, on a shallow copy of the model, and are then timed in turn.
"""

import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.harness.results import Figures, Results, attempt
from benchmarks.harness.turns import TURN, Job, in_turns
from benchmarks.training.recipes import step_of, words_of
from benchmarks.training.workloads import Workload

PRODUCTS = re.compile("gemm|nvjet|cutlass|xmma|flash|fmha|sdpa|matmul", re.IGNORECASE)


class Run(NamedTuple):
    name: str
    workload: Workload
    recipe: str
    is_cold: bool = False  # nothing is compiled before its first step


def measure(workload: Workload, recipe: str) -> Figures:
    step = step_of(*workload.build(), recipe)

    def timed(steps: int) -> tuple[float, float]:
        torch.cuda.synchronize()
        began = time.perf_counter()
        loss = [step() for _ in range(steps)][-1].item()
        return (time.perf_counter() - began) / steps, loss

    first, first_loss = timed(1)
    timed(9)
    torch.cuda.reset_peak_memory_stats()
    times, losses = zip(*(timed(4) for _ in range(3)))
    peak = torch.cuda.max_memory_allocated() / 2**30
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(1)
    kernels = sorted(((e.device_time_total / 1e3, e.key) for e in profile.key_averages()), reverse=True)
    return {
        "ms": round(statistics.median(times) * 1e3, 1),
        "device_ms": round(sum(ms for ms, _ in kernels), 1),
        "products_ms": round(sum(ms for ms, key in kernels if PRODUCTS.search(key)), 1),
        "peak_GiB": round(peak, 1),
        "first_s": round(first, 1),
        "losses": [round(first_loss, 3), round(losses[-1], 3)],
        "kernels": [[round(ms, 2), key[:70]] for ms, key in kernels[:16]],
    }


def rehearsal_of(run: Run) -> Workload:
    return run.workload if "compile" in words_of(run.recipe) else run.workload.shallow()


def rehearsal_gib(run: Run) -> float:
    """An estimate, from the weights with their state, the logits with their gradient, and the activations."""
    workload = rehearsal_of(run)
    config = workload.config()
    width, vocabulary = config.hidden_size, getattr(config, "vocab_size", 0)
    weights = 2 * vocabulary * width + 12 * config.num_hidden_layers * width**2
    tokens = workload.batch * workload.lengths[0]
    return (10 * weights + tokens * (4 * vocabulary + 40 * config.num_hidden_layers * width)) / 2**30


def work(run: Run, empty_folder: str) -> Iterator[Any]:
    is_peer = not words_of(run.recipe) & {"apex", "by-hand"}
    if run.is_cold:
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=empty_folder)
    else:
        attempt(lambda: step_of(*rehearsal_of(run).build(), run.recipe)(), is_peer=is_peer)
        torch.compiler.reset()  # what it has compiled stays on disk
    yield TURN
    yield run, attempt(measure, run.workload, run.recipe, is_peer=is_peer)


def time_runs(results: Results, runs: Sequence[Run]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        jobs = [Job(work, (run, folder), 0 if run.is_cold else rehearsal_gib(run)) for run in runs]
        for run, figures in in_turns(jobs):
            if figures:
                results.add(run.name, {"batch": run.workload.shape(), run.recipe: figures})
