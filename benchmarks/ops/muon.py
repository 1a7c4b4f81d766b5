"""One step of FusedMuon and of torch.optim.Muon on a model's hidden matrices, in float32 and in turns.

python -m benchmarks.ops.muon

Exits with 1 if a target is missed.
"""

import statistics
import sys

import torch

from apex.optimizers import FusedMuon
from benchmarks.harness.timing import measure

# The shapes, and the target as a share of PyTorch's time.
MODELS = {
    "llama-1b": (([(2048, 2048), (512, 2048), (8192, 2048)] * 2 + [(2048, 8192)]) * 16, 0.5),
    "gpt2": ([(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12, 0.25),
}
MOST_GIB = 2


def matrices(model):
    params = [torch.randn(shape, device="cuda", requires_grad=True) for shape in MODELS[model][0]]
    for p in params:
        p.grad = torch.randn_like(p) * 1e-3
    return params


def work_space(step):
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**30


def compare(model):
    params, target = matrices(model), MODELS[model][1]
    steps = {"ours": FusedMuon(params).step, "PyTorch's": torch.optim.Muon(params).step}
    runs = [{name: measure(step, rounds=3, calls=3) for name, step in steps.items()} for _ in range(3)]
    times = {
        name: {key: statistics.median(run[name][key] for run in runs) / 1e3 for key in runs[0][name]} for name in steps
    }
    for name, step in steps.items():
        print(
            "{}, {}: loop {loop:.2f} ms, device {gpu:.2f} ms, {:.2f} GiB".format(
                model, name, work_space(step), **times[name]
            )
        )
    share = times["ours"]["loop"] / times["PyTorch's"]["loop"]
    print(f"{model}: {share:.3f} of PyTorch's time, target {target}", flush=True)
    return share <= target and work_space(steps["ours"]) <= MOST_GIB


if __name__ == "__main__":
    sys.exit(not all(list(map(compare, MODELS))))
