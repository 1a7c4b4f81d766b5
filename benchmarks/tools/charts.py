"""Draws the charts of docs/reference/benchmarks.md: python -m benchmarks.tools.charts FOLDER

FOLDER receives an image for each that it holds of speed.json, steps.json and widths.json, as `make bench` leaves them,
and of float8.json and optimizers.json, from benchmarks.training.float8_training and optimizer_training.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

# name, colour, marker
STYLES = {
    "apex": ("Reapex", "#0072b2", "o"),
    "torch": ("PyTorch", "#d55e00", "s"),
    "compile": ("torch.compile", "#cc79a7", "^"),
    "liger": ("Liger", "#e69f00", "v"),
    "nvidia": ("NVIDIA Apex, separate run", "#009e73", "D"),
}
# Milliseconds for PyTorch, O1 and O2 in the run that h100-nvidia-apex.json comes from.
NVIDIA_STEPS = {
    "bert-large 32": (107.3, 133.9, 92.3),
    "bert-base 8": (33.0, 43.7, 36.1),
    "resnet50 256": (53.6, 55.1, 55.1),
}


def whole_steps(steps):
    figure, axes = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    rows = [(model, level) for model in steps for level in ("O1", "O2")]
    shares = {
        "apex": [steps[model][level]["ms"] / steps[model]["torch"]["ms"] for model, level in rows],
        "nvidia": [NVIDIA_STEPS[model][int(level[1])] / NVIDIA_STEPS[model][0] for model, level in rows],
    }
    for offset, (impl, values) in zip((-0.2, 0.2), shares.items()):
        name, colour, _ = STYLES[impl]
        bars = axes.barh([row + offset for row in range(len(rows))], values, 0.4, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=-50, color="white", fontsize=9)
    axes.axvline(1, color=STYLES["torch"][1], label="PyTorch autocast and GradScaler")
    axes.set_yticks(range(len(rows)), [f"{model.split()[0]}, {level}" for model, level in rows])
    axes.invert_yaxis()
    axes.set_xlabel("time of a step over PyTorch's in the same run (lower is faster)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def operations(cases, nvidia):
    figure, both = pyplot.subplots(1, 2, figsize=(10, 9), sharey=True, layout="constrained")
    for axes, key, title in zip(both, ("gpu", "loop"), ("device time", "loop time")):
        axes.axvspan(0.5, 1, color="0.9", label="a peer is faster")
        axes.axvline(1, color=STYLES["apex"][1], label="Reapex")
        # Host time cannot be compared between runs.
        for impl in ("torch", "compile", "liger", "nvidia")[: 4 if key == "gpu" else 3]:
            points = []
            for row, (name, case) in enumerate(cases.items()):
                peer = nvidia.get(name, {}).get("apex") if impl == "nvidia" else case.get(impl)
                if impl != "nvidia" and "fast-layer" in name:
                    peer = cases.get(name.replace("fast-", ""), {}).get(impl)
                if isinstance(peer, dict) and isinstance(case.get("apex"), dict):
                    points.append((peer[key] / case["apex"][key], row))
            if points:
                label, colour, marker = STYLES[impl]
                axes.scatter(*zip(*points), s=22, color=colour, marker=marker, label=label, zorder=3)
        axes.set(xscale="log", xlim=(0.5, 160), xlabel=f"a peer's {title} over ours")
        axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"])
        axes.grid(color="0.85", linewidth=0.5)
    labels = [name.removeprefix("optimizer ").removeprefix("norm ") for name in cases]
    both[0].set_yticks(range(len(cases)), labels, fontsize=8)
    both[0].set_ylim(len(cases), -1)
    figure.legend(*both[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    return figure


def norm_widths(table):
    figure, both = pyplot.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for axes, kind, title in zip(both, ("layer", "rms"), ("layer norm", "RMS norm")):
        rows = {int(name.split()[1]): row for name, row in table.items() if name.startswith(kind)}
        for impl in next(iter(rows.values())):
            name, colour, marker = STYLES[impl]
            axes.plot(list(rows), [row[impl] for row in rows.values()], marker=marker, ms=4, color=colour, label=name)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ticker.ScalarFormatter())
        axes.set(yscale="log", title=title, xlabel="width")
        axes.set_yticks([1, 1.5, 2, 3, 5, 10, 20], ["1", "1.5", "2", "3", "5", "10", "20"])
        axes.minorticks_off()
        axes.grid(color="0.85", linewidth=0.5)
    both[0].set_ylabel("device time over the floor")
    figure.legend(*both[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def curves(runs, key):
    """Of runs that differ in `key` and in their seeds. On the right, against the first run."""
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    base, names = runs[0]["validation"], list(dict.fromkeys(run[key] for run in runs))
    for run in runs:
        curve, style = (
            run["validation"],
            {"color": f"C{names.index(run[key])}", "linestyle": "--" if run["seed"] else "-"},
        )
        left.plot(list(map(int, curve)), curve.values(), label=f"{run[key]}, seed {run['seed']}", **style)
        right.plot(list(map(int, curve)), [100 * (curve[step] / base[step] - 1) for step in curve], **style)
    left.set(xlabel="step", ylabel="validation loss, nats a byte")
    right.set(xlabel="step", ylabel=f"% above {names[0]} with seed 0")
    left.legend(frameon=False)
    return figure


def main(folder):
    nvidia = json.loads((Path(__file__).parents[1] / "h100-nvidia-apex.json").read_text())
    charts = {
        "steps": ("whole_steps", whole_steps),
        "speed": ("operations", lambda speed: operations(speed["cases"], nvidia["cases"])),
        "widths": ("norm_widths", norm_widths),
        "float8": ("float8_curves", lambda runs: curves(runs, "precision")),
        "optimizers": ("optimizer_curves", lambda runs: curves(runs, "optimizer")),
    }
    for name, (image, draw) in charts.items():
        if (source := folder / f"{name}.json").exists():
            draw(json.loads(source.read_text())).savefig(folder / f"{image}.png", dpi=100)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
