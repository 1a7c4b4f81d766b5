"""NVIDIA Apex's recorded figures: its source of July 2026, with `amp` from release 25.04, on PyTorch 2.11."""

import json

from benchmarks.harness.catalog import ROOT
from benchmarks.tools.tables import Run

RECORDED = json.loads((ROOT / "benchmarks" / "h100-nvidia-apex.json").read_text())
# Milliseconds and peak GiB of whole steps, on the same model of card. PyTorch's are from that run too.
STEPS = {
    "bert-large": {"torch": (107.3, 19.7), "O1": (133.9, 22.8), "O2": (92.3, 17.1)},
    "bert-base": {"torch": (33.0, 3.0), "O1": (43.7, 3.2), "O2": (36.1, 2.9)},
    "resnet50": {"torch": (53.6, 11.0), "O1": (55.1, 11.0), "O2": (55.1, 11.0)},
}
FIGURES = {
    # Host time cannot be compared between runs.
    "speed": {name: {"gpu": case["apex"]["gpu"]} for name, case in RECORDED["cases"].items()},
    "whole_steps": {
        name: {recipe: {"ms": ms, "peak_GiB": gib} for recipe, (ms, gib) in row.items()} for name, row in STEPS.items()
    },
}


def beside(benchmark: str, run: Run) -> Run:
    """The run with NVIDIA's figures as `nvidia` in each case, if it was on the same model of card."""
    theirs = FIGURES.get(benchmark, {}) if run["machine"].get("card") == RECORDED["card"] else {}
    cases = {name: case | {"nvidia": theirs[name]} if name in theirs else case for name, case in run["cases"].items()}
    return run | {"cases": cases}
