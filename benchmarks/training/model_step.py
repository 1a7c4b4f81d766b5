"""Time whole bfloat16 and fp8 training steps of unmodified Hugging Face models on a GPU, ours beside its peers'.

A step is forward, backward, clipping and AdamW, on random weights and tokens. `products_ms` is the device time of the
matrix products and attention in that step. `first_s` is the first step: with an empty cache where a recipe of ours
does without torch.compile, and otherwise with a full one.

--with takes any recipes of recipes.py, in place of each model's usual ones. The targets are in check_models.py.
"""

from benchmarks.harness.results import Results, record
from benchmarks.training.check_models import hold_targets
from benchmarks.training.model_runs import Run, time_runs
from benchmarks.training.workloads import MODELS

BF16 = ["apex", "apex+blocks", "bf16+blocks"]
RECIPES = {
    "llama-1b": [*BF16, "bf16+liger", "apex+fp8", "bf16+ao+blocks"],
    "llama-8b-quarter": [*BF16, "bf16+liger", "apex+fp8", "bf16+ao+blocks"],
    "qwen3-0.6b": [*BF16, "bf16+liger", "apex+fp8"],
    "gpt2": [*BF16, "bf16+compile"],  # the others are slower when compiled whole, and take minutes over it
    "bert-large": BF16,
}
COLD = ("apex", "apex+fp8")


def main(results: Results, impls: list[str]) -> None:
    models = results.chosen(MODELS)
    runs = [Run(name, models[name], recipe, recipe in COLD) for name in models for recipe in impls or RECIPES[name]]
    time_runs(results, runs)
    hold_targets(results)


if __name__ == "__main__":
    record(main, peers=["transformers", "liger-kernel", "torchao"], impls=[])
