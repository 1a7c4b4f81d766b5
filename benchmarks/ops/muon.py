"""One step of FusedMuon and of torch.optim.Muon on a model's hidden matrices, in float32 and in turns.

Times are microseconds, as in speed.py.
"""

import torch

from apex.optimizers import FusedMuon
from benchmarks.harness.models import parameters_of
from benchmarks.harness.results import Figures, Results, over_best_peer, record
from benchmarks.harness.timing import alternately

# The shapes, and the target as a share of PyTorch's time.
MODELS = {
    "llama-1b": (([(2048, 2048), (512, 2048), (8192, 2048)] * 2 + [(2048, 8192)]) * 16, 0.5),
    "gpt2": ([(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12, 0.25),
}
MOST_GIB = 2


def work_space(step):
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**30


def compare(model: str) -> Figures:
    params = parameters_of(MODELS[model][0], "cuda", 1e-3)
    steps = {"apex": FusedMuon(params).step, "torch": torch.optim.Muon(params).step}
    times = alternately(steps, turns=3, rounds=3, calls=3)
    return {impl: times[impl] | {"work_GiB": round(work_space(step), 3)} for impl, step in steps.items()}


def main(results: Results) -> None:
    for model, (_, target) in results.chosen(MODELS).items():
        results.add(model, figures := compare(model))
        results.hold(model, "loop time over PyTorch's", over_best_peer(figures, "loop"), target)
        results.hold(model, "work space in GiB", figures["apex"]["work_GiB"], MOST_GIB)


if __name__ == "__main__":
    record(main)
