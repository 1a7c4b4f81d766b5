"""Time whole training steps of unmodified libraries on a GPU, without apex and with.

APEX_CLIENTS names the folder in which the clients are installed, as by `make bench`.

The programs are those of tests/clients, at full size, or with --layers in place of each model's own number. Each run
has a process of its own. They start together, and then have the GPU in turn.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.machine import versions
from benchmarks.harness.results import Figures, Results, record
from benchmarks.harness.turns import TURN, Job, in_turns

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from clients import environment

WARM_UP, ROUNDS, STEPS = 3, 5, 2


class Clock:
    """Call `tick` after every step."""

    def __init__(self):
        self.steps, self.marks = 0, []

    def tick(self):
        self.steps += 1
        if self.steps >= WARM_UP and (self.steps - WARM_UP) % STEPS == 0:
            torch.cuda.synchronize()
            self.marks.append(time.perf_counter())

    def report(self, loss):
        times = [(end - start) / STEPS * 1e3 for start, end in zip(self.marks, self.marks[1:])]
        figures = {"ms": statistics.median(times), "least": min(times), "most": max(times)}
        figures |= {"peak_GiB": torch.cuda.max_memory_allocated() / 2**30, "loss": loss}
        return {name: round(value, 3) for name, value in figures.items()}


def megatron(level: str | None, layers: int) -> Callable[[], Figures]:
    """GPT-2 medium in bfloat16, on 4 × 1024 tokens."""
    from clients.programs.megatron import Training

    sizes = {"num_layers": layers or 24, "hidden_size": 1024, "num_attention_heads": 16}
    training = Training(torch.bfloat16, (4, 1024), 50304, lr=1e-4, **sizes)

    def train() -> Figures:
        clock = Clock()
        for _ in range(WARM_UP + ROUNDS * STEPS):
            loss = training.step(microbatches=1)
            clock.tick()
        return clock.report(loss.item())

    return train


def transformers(level: str | None, layers: int) -> Callable[[], Figures]:
    """T5 base in float16, on 32 × 512 tokens with 128 labels each."""
    from transformers import TrainerCallback

    from clients.programs import DEVICE
    from clients.programs.transformers import apex_backend, make_trainer, t5

    class Tick(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            clock.tick()

    torch.manual_seed(0)
    with DEVICE:
        model = t5(vocab_size=32128, d_model=768, d_kv=64, d_ff=3072, num_heads=12, num_layers=layers or 12)
    steps = WARM_UP + ROUNDS * STEPS
    rows = [{"input_ids": ids, "labels": ids[:128]} for ids in torch.randint(1, 32128, (32, 512))] * steps
    options = apex_backend(level) if level else {"fp16": True}
    trainer = make_trainer(model, rows, max_steps=steps, per_device_train_batch_size=32, learning_rate=1e-4, **options)
    trainer.add_callback(Tick())
    clock = Clock()
    return lambda: clock.report(trainer.train().training_loss)


# name: the program, its library, and for each recipe whether apex is there and at which level
CASES = {
    "Megatron, GPT": (megatron, "megatron-core", {"without": (False, None), "with": (True, None)}),
    "Trainer, T5": (
        transformers,
        "transformers",
        {"without": (False, None), "with": (True, None), "O1": (True, "O1"), "O2": (True, "O2")},
    ),
}


def work(name: str, recipe: str, layers: int, variables: dict[str, str], folder: str) -> Iterator[Any]:
    os.environ.update(variables)
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
    os.chdir(folder)
    program, _, recipes = CASES[name]
    train = program(recipes[recipe][1], layers)
    yield TURN
    yield name, {recipe: train()}


def main(results: Results, layers: int) -> None:
    if "APEX_CLIENTS" not in os.environ:
        raise RuntimeError("APEX_CLIENTS must name the folder of the client libraries. `make bench` installs them.")
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for name, (program, library, recipes) in results.chosen(CASES).items():
            for recipe, (with_apex, _) in recipes.items():
                variables = environment(program.__name__, with_apex)
                results.machine["peers"] |= versions([library], variables["PYTHONPATH"].split(os.pathsep))
                jobs.append(Job(work, (name, recipe, layers, variables, folder)))
        for name, figures in in_turns(jobs):
            results.add(name, figures)


if __name__ == "__main__":
    record(main, layers=0)
