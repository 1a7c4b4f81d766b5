"""A step of FusedAdam beside PyTorch's fused AdamW on the CPU. They take turns, so a busy machine slows both alike."""

import statistics
import time

import torch

from apex.optimizers import FusedAdam
from benchmarks.harness.models import parameters_of, transformer_shapes
from benchmarks.harness.results import Results, record

CASES = {
    "16 tensors of 500,000": [(500_000,)] * 16,
    "500 tensors of 1,000": [(1000,)] * 500,
    "a 4-layer transformer": transformer_shapes(4, 256, 8000),
}


def main(results: Results) -> None:
    for name, shapes in results.chosen(CASES).items():
        steps = {
            "apex": FusedAdam(parameters_of(shapes, "cpu"), weight_decay=0.01).step,
            "torch": torch.optim.AdamW(parameters_of(shapes, "cpu"), fused=True).step,
        }
        times = {impl: [] for impl in steps}
        for _ in range(30):
            for impl, step in steps.items():
                began = time.perf_counter()
                step()
                times[impl].append((time.perf_counter() - began) * 1e3)
        results.add(name, {impl: {"ms": round(statistics.median(found), 3)} for impl, found in times.items()})


if __name__ == "__main__":
    record(main, "cpu")
