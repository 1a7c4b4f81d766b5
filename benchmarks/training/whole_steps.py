"""Whole float16 steps of train_step.py at O1 and O2, beside PyTorch's autocast and GradScaler.

Each run is a process of its own. They start up side by side, and then take turns on the GPU.
"""

import collections
import statistics
from collections.abc import Iterator
from typing import Any

import torch._dynamo  # noqa: F401 (the slow imports come before the turn)

from benchmarks.harness.results import Results, record
from benchmarks.harness.turns import TURN, Job, in_turns
from benchmarks.training.train_step import measure

RECIPES = ("torch", "O1", "O2")
# model: the batch, how many runs of each recipe, and the targets as shares of PyTorch's time
MODELS = {
    "bert-large": (32, 1, {"O1": 0.83, "O2": 0.80}),
    "bert-base": (8, 3, {"O1": 0.90, "O2": 0.75}),
    "resnet50": (256, 1, {"O1": 0.98, "O2": 0.97}),
}


def work(name: str, batch: int, recipe: str) -> Iterator[Any]:
    yield TURN
    yield name, batch, recipe, measure(name, batch, recipe)


def main(results: Results) -> None:
    models, runs = results.chosen(MODELS), collections.defaultdict(list)
    jobs = [
        Job(work, (name, batch, recipe))
        for name, (batch, count, _) in models.items()
        for _ in range(count)
        for recipe in RECIPES
    ]
    for name, batch, recipe, figures in in_turns(jobs):
        (found := runs[name, recipe]).append(figures)
        medians = {key: statistics.median(run[key] for run in found) for key in figures}
        results.add(name, {"batch": batch, recipe: medians | {"runs": len(found)}})
    for name, (*_, targets) in models.items():
        for recipe, target in targets.items():
            share = results.cases[name][recipe]["ms"] / results.cases[name]["torch"]["ms"]
            results.hold(f"{name} {recipe}", "the time over PyTorch's", share, target)


if __name__ == "__main__":
    record(main, peers=["torchvision"])
