"""Time whole training steps of unmodified libraries on a GPU, without apex and with: `make bench-clients`.

python -m benchmarks.training.clients [REGEX] [--layers N]

APEX_CLIENTS names the folder in which the clients are installed.

The programs are those of tests/clients, at full size. Each case has a process of its own. They start together,
and then have the GPU in turn.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from clients import environment

WARM_UP, ROUNDS, STEPS = 3, 5, 2

CASES = {  # the client, whether apex is there, and the recipe
    "megatron GPT, without": ("megatron", False, None),
    "megatron GPT, with": ("megatron", True, None),
    "Trainer T5, autocast, without": ("transformers", False, None),
    "Trainer T5, autocast, with": ("transformers", True, None),
    "Trainer T5, O1": ("transformers", True, "O1"),
    "Trainer T5, O2": ("transformers", True, "O2"),
}


class Clock:
    """Call `tick` after every step."""

    def __init__(self):
        self.steps, self.marks = 0, []
        print("ready", flush=True)
        if not sys.stdin.readline():
            sys.exit("the benchmark has ended")

    def tick(self):
        import torch

        self.steps += 1
        if self.steps >= WARM_UP and (self.steps - WARM_UP) % STEPS == 0:
            torch.cuda.synchronize()
            self.marks.append(time.perf_counter())

    def report(self, loss):
        import torch

        times = [(end - start) / STEPS * 1e3 for start, end in zip(self.marks, self.marks[1:])]
        figures = {"ms": statistics.median(times), "least": min(times), "most": max(times)}
        figures |= {"peak_GiB": torch.cuda.max_memory_allocated() / 2**30, "loss": loss}
        print("result", json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)


def megatron(recipe, layers):
    """GPT-2 medium in bfloat16, on 4 × 1024 tokens."""
    import torch

    from clients.programs.megatron import Training

    sizes = {"num_layers": layers or 24, "hidden_size": 1024, "num_attention_heads": 16}
    training = Training(torch.bfloat16, (4, 1024), 50304, lr=1e-4, **sizes)
    clock = Clock()
    for _ in range(WARM_UP + ROUNDS * STEPS):
        loss = training.step(microbatches=1)
        clock.tick()
    clock.report(loss.item())


def transformers(recipe, layers):
    """T5 base in float16, on 32 × 512 tokens with 128 labels each."""
    import torch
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
    options = apex_backend(recipe) if recipe else {"fp16": True}
    trainer = make_trainer(model, rows, max_steps=steps, per_device_train_batch_size=32, learning_rate=1e-4, **options)
    trainer.add_callback(Tick())
    clock = Clock()
    loss = trainer.train().training_loss
    clock.report(loss)


def read_until(worker, word):
    for line in worker.stdout:
        if line.startswith(word):
            return line.removeprefix(word)
    raise RuntimeError(f"{worker.args[-1]} ended with status {worker.wait()}")


def main(options, folder):
    workers = {}
    for case, (client, with_apex, _) in CASES.items():
        if re.search(options.regex, case):
            command = [sys.executable, Path(__file__).resolve(), f"--layers={options.layers}", "--worker", case]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers[case] = subprocess.Popen(
                command, cwd=folder, env=os.environ | environment(client, with_apex), **pipes
            )
    for worker in workers.values():
        read_until(worker, "ready")
    for case, worker in workers.items():
        print(file=worker.stdin, flush=True)
        print(json.dumps({"case": case, **json.loads(read_until(worker, "result"))}), flush=True)
        worker.kill()
        worker.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("regex", nargs="?", default="")
    parser.add_argument("--layers", type=int, default=0, help="instead of each model's own number")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        client, _, recipe = CASES[options.worker]
        {"megatron": megatron, "transformers": transformers}[client](recipe, options.layers)
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(options, folder)
