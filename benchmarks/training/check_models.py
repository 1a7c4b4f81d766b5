"""The targets of model_step.py."""

import re

from benchmarks.harness.results import Figures, Results

# model: (the fastest bfloat16 peer so far, our time as a share of the fastest, our peak in GiB)
BF16 = {
    "llama-1b": ("bf16+blocks", 0.95, 19.2),
    "llama-8b-quarter": ("bf16+blocks", 0.94, 30.8),
    "qwen3-0.6b": ("bf16+blocks", 0.88, 14.5),
    "gpt2": ("bf16+compile", 0.85, 6.5),
    "bert-large": ("bf16+blocks", 0.85, 15.5),
}
FP8 = {
    "llama-1b": ("bf16+ao+blocks", 0.85, 19.2),
    "llama-8b-quarter": ("bf16+ao+blocks", 0.90, 30.8),
    "qwen3-0.6b": ("apex", 1.0, 14.5),
}
TARGETS = {"apex": BF16, "apex+blocks": BF16, "apex+fp8": FP8}
FIRST_STEP_S = 15  # without torch.compile


def judge(results: Results, model: str, recipe: str, rows: dict[str, Figures]) -> None:
    name, (peer, share, peak) = f"{model} {recipe}", TARGETS[recipe][model]
    if recipe not in rows or peer not in rows:
        results.hold(name, f"the time beside {peer}", None, share)
        return
    ours = rows[recipe]
    rivals = [row for other, row in rows.items() if other == peer or not re.search("apex|by-hand|ao", other)]
    results.hold(name, "the time over the fastest peer's", ours["ms"] / min(row["ms"] for row in rivals), share)
    results.hold(name, "the peak in GiB", ours["peak_GiB"], peak)
    if "blocks" not in recipe:
        results.hold(name, "the first step in seconds", ours["first_s"], FIRST_STEP_S)
    for which, found, wanted, most in zip(("first", "last"), ours["losses"], rows[peer]["losses"], (0.05, 0.5)):
        results.hold(name, f"the {which} loss's distance from the peer's", abs(found - wanted), most)


def hold_targets(results: Results) -> None:
    for model, figures in results.cases.items():
        rows = {recipe: row for recipe, row in figures.items() if isinstance(row, dict)}
        for recipe, models in TARGETS.items():
            if model in models:
                judge(results, model, recipe, rows)
