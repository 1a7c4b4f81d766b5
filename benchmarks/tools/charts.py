"""The charts of the benchmarks page, each drawn from the cases of one run. What a run lacks is left out."""

import statistics
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

Cases = dict[str, dict[str, Any]]

# name, colour, marker
STYLES = {
    "apex": ("Reapex", "#0072b2", "o"),
    "torch": ("PyTorch", "#d55e00", "s"),
    "compile": ("torch.compile", "#cc79a7", "^"),
    "liger": ("Liger", "#e69f00", "v"),
    "nvidia": ("NVIDIA Apex, separate run", "#009e73", "D"),
}


def has(case: dict[str, Any], impl: str, key: str) -> bool:
    return isinstance(case.get(impl), dict) and key in case[impl]


def whole_steps(cases: Cases) -> Figure:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    rows = [(model, level) for model in cases for level in ("O1", "O2") if {level, "torch"} <= cases[model].keys()]
    runs = {"apex": cases, "nvidia": {model: case["nvidia"] for model, case in cases.items() if "nvidia" in case}}
    for offset, (impl, run) in zip((-0.2, 0.2), runs.items()):
        if run:
            name, colour, _ = STYLES[impl]
            shares = [run[model][level]["ms"] / run[model]["torch"]["ms"] for model, level in rows]
            bars = axes.barh([row + offset for row in range(len(rows))], shares, 0.4, color=colour, label=name)
            axes.bar_label(bars, fmt="%.2f", padding=-50, color="white", fontsize=9)
    axes.axvline(1, color=STYLES["torch"][1], label="PyTorch autocast and GradScaler")
    axes.set_yticks(range(len(rows)), [f"{model}, {level}" for model, level in rows])
    axes.invert_yaxis()
    axes.set_xlabel("time of a step over PyTorch's in the same run (lower is faster)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def operations(cases: Cases) -> Figure:
    figure = Figure(figsize=(10, 9), layout="constrained")
    both = figure.subplots(1, 2, sharey=True)
    for axes, key, title in zip(both, ("gpu", "loop"), ("device time", "loop time")):
        axes.axvline(1, color=STYLES["apex"][1], label="Reapex")
        least = 0.5
        for impl in ("torch", "compile", "liger", "nvidia"):
            points = []
            for row, (name, case) in enumerate(cases.items()):
                peers = cases.get(name.replace("fast-layer", "layer"), {}) | case
                if has(peers, impl, key) and has(case, "apex", key):
                    points.append((peers[impl][key] / case["apex"][key], row))
            if points:
                label, colour, marker = STYLES[impl]
                axes.scatter(*zip(*points), s=22, color=colour, marker=marker, label=label, zorder=3)
                least = min(least, 0.9 * min(points)[0])  # no loss falls off the chart
        axes.axvspan(least, 1, color="0.9", label="a peer is faster", zorder=0)
        axes.set(xscale="log", xlabel=f"a peer's {title} over ours")
        axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"])
        axes.set_xlim(least, 160)
        axes.grid(color="0.85", linewidth=0.5)
    labels = [name.removeprefix("optimizer ").removeprefix("norm ") for name in cases]
    both[0].set_yticks(range(len(cases)), labels, fontsize=8)
    both[0].set_ylim(len(cases), -1)
    figure.legend(*both[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    return figure


def norm_widths(cases: Cases) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    both = figure.subplots(1, 2, sharey=True)
    for axes, kind, title in zip(both, ("layer", "rms"), ("layer norm", "RMS norm")):
        rows = {int(name.split()[1]): case for name, case in cases.items() if name.startswith(kind)}
        for impl, (name, colour, marker) in STYLES.items():
            if points := [(width, row[impl]["over_floor"]) for width, row in rows.items() if has(row, impl, "gpu")]:
                axes.plot(*zip(*points), marker=marker, ms=4, color=colour, label=name)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ticker.ScalarFormatter())
        axes.set(yscale="log", title=title, xlabel="width")
        axes.set_yticks([1, 1.5, 2, 3, 5, 10, 20], ["1", "1.5", "2", "3", "5", "10", "20"])
        axes.minorticks_off()
        axes.grid(color="0.85", linewidth=0.5)
    both[0].set_ylabel("device time over the floor")
    figure.legend(*both[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def curves(cases: Cases) -> Figure:
    """Each case's mean, with its seeds faint behind it. On the right, against the first case's mean."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    base = None
    for index, (name, case) in enumerate(cases.items()):
        seeds = [dict(case[key]["curve"]) for key in case if has(case, key, "curve")]
        mean = {step: statistics.mean(curve[step] for curve in seeds) for step in seeds[0]}
        base = base or mean
        for curve, style in (mean, {"label": name}), *((curve, {"alpha": 0.3, "linewidth": 0.7}) for curve in seeds):
            left.plot(list(curve), list(curve.values()), color=f"C{index}", **style)
            right.plot(
                list(curve), [100 * (curve[step] / base[step] - 1) for step in curve], color=f"C{index}", **style
            )
    left.set(xlabel="step", ylabel="validation loss, nats a byte")
    right.set(xlabel="step", ylabel=f"% above {next(iter(cases))}")
    left.legend(frameon=False, fontsize=9)
    return figure


# image: the benchmark, and what draws it
CHARTS = {
    "whole_steps": ("whole_steps", whole_steps),
    "operations": ("speed", operations),
    "norm_widths": ("norm_widths", norm_widths),
    "float8_curves": ("float8_training", curves),
    "bfloat16_curves": ("bfloat16_training", curves),
    "optimizer_curves": ("optimizer_training", curves),
}
