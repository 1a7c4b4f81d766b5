"""The steps of model_step.py on other kinds of model and batch, beside the untouched model. Ours may not be slower.

LoRA is left out where peft is not installed.
"""

import importlib.util

from benchmarks.harness.results import Results, over_best_peer, record
from benchmarks.training.model_runs import Run, time_runs
from benchmarks.training.workloads import OTHER_MODELS


def main(results: Results) -> None:
    has_peft = importlib.util.find_spec("peft") is not None
    models = results.chosen({name: model for name, model in OTHER_MODELS.items() if has_peft or not model.lora_rank})
    time_runs(results, [Run(name, model, recipe) for name, model in models.items() for recipe in ("apex", "bf16")])
    for name in models:
        results.hold(name, "the time over the untouched model's", over_best_peer(results.cases[name], "ms"), 1)


if __name__ == "__main__":
    record(main, peers=["transformers", "peft"])
