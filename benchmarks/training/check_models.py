"""Hold the output of model_step.py against the targets.

    python -m benchmarks.training.check_models RESULTS.jsonl [REGEX]

The peer's row must come from the same run on the same machine.
"""

import json
import re
import sys
from pathlib import Path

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


def judge(rows, recipe, peer, share, peak):
    """A line of figures, and whether every target holds."""
    if recipe not in rows or peer not in rows:
        return f"needs the rows {recipe} and {peer}", False
    ours = rows[recipe]
    rivals = [row for name, row in rows.items() if name == peer or not re.search("apex|by-hand|ao", name)]
    ratio = ours["ms"] / min(row["ms"] for row in rivals)
    first, last = (abs(a - b) for a, b in zip(ours["losses"], rows[peer]["losses"]))
    holds = {
        "time": ratio <= share,
        "memory": ours["peak_GiB"] <= peak,
        "first step": "blocks" in recipe or ours["first_s"] <= FIRST_STEP_S,
        "loss": first < 0.05 and last < 0.5,
    }
    short = ", ".join(name for name, good in holds.items() if not good)
    return f"{ratio:.2f} of the peer ({share}), {ours['peak_GiB']} GiB ({peak})" + f"  short: {short}" * bool(
        short
    ), not short


def main():
    measured = [row for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()) if "ms" in row]
    verdicts = []
    for recipe, models in TARGETS.items():
        for model, target in models.items():
            if re.search("".join(sys.argv[2:3]), case := f"{model} {recipe}"):
                line, good = judge({row["recipe"]: row for row in measured if row["model"] == model}, recipe, *target)
                print(f"{case:32}{line}")
                verdicts.append(good)
    print(f"{sum(verdicts)} of {len(verdicts)} model targets met")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
