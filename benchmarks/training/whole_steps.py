"""Every recipe of train_step.py beside PyTorch's, held against the targets. Exits with 1 if one is missed.

    python -m benchmarks.training.whole_steps OUT.json [REGEX]

Each run is a process of its own. They start up side by side, and then take turns on the GPU.
"""

import contextlib
import io
import json
import multiprocessing
import re
import runpy
import statistics
import sys
from pathlib import Path

RECIPES = ("torch", "O1", "O2")
# (model, batch): how many runs of each recipe, and the targets for O1 and O2 as shares of PyTorch's time
MODELS = {("bert-large", 32): (1, 0.98, 0.81), ("bert-base", 8): (3, 1.00, 0.90), ("resnet50", 256): (1, 1.00, 0.98)}


def work(arguments, turn):
    import torch._dynamo  # noqa: F401 (the slow imports come before the turn)

    turn.send("ready")
    turn.recv()
    sys.argv = ["train_step.py", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(Path(__file__).with_name("train_step.py")))
    turn.send(json.loads(printed.getvalue().splitlines()[-1]))


def run_in_turn(runs):
    context, workers = multiprocessing.get_context("spawn"), []
    for arguments in runs:
        ours, theirs = context.Pipe()
        workers.append((context.Process(target=work, args=(arguments, theirs), daemon=True), ours))
        workers[-1][0].start()
        theirs.close()  # so that a worker's death ends the wait for it
    for _, pipe in workers:
        pipe.recv()
    for worker, pipe in workers:
        pipe.send("go")
        result = pipe.recv()
        worker.kill()  # quicker than its shutdown
        worker.join()
        yield result


def main(out, pattern=""):
    models = {model: settings for model, settings in MODELS.items() if re.search(pattern, model[0])}
    runs = [(*model, recipe) for model, (count, *_) in models.items() for _ in range(count) for recipe in RECIPES]
    results, table, missed = list(run_in_turn(runs)), {}, False
    for (name, batch), (_, *targets) in models.items():
        row = table[f"{name} {batch}"] = {}
        for recipe, target in zip(RECIPES, (1.0, *targets)):
            found = [result for result in results if result["case"] == f"{name} {batch} {recipe}"]
            row[recipe] = {key: statistics.median(result[key] for result in found) for key in ("ms", "peak_GiB")}
            share = row[recipe]["ms"] / row["torch"]["ms"]
            missed |= share > target
            print(name, batch, recipe, row[recipe], f"{share:.2f} of PyTorch's time", "short" * (share > target))
    Path(out).write_text(json.dumps(table, indent=1))
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
