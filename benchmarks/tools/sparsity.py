"""Time the permutation search, and semi-structured inference beside dense, on a GPU.

`resnet50` needs torchvision. Its weights are those of a fresh model.
"""

import copy
import time

import numpy as np
import torch
from torch import nn

from apex.contrib.sparsity import ASP, to_semi_structured
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.permutation_search_kernels import accelerated_search_for_good_permutation, sum_after_2_to_4
from benchmarks.harness.results import Results, record
from benchmarks.harness.timing import measure

# Columns in a group, escapes, and the magnitude that NVIDIA Apex publishes for them.
PUBLISHED = [(8, 0, 2919.757), (8, 100, 2919.758), (12, 0, 2921.947)]
WIDTHS, ROWS = (1024, 4096, 8192), (16, 2048, 8192)


def published(results: Results) -> None:
    matrix = torch.from_numpy(np.random.RandomState(1).rand(128, 64)).float().cuda()
    accelerated_search_for_good_permutation(matrix[:8, :16], {"escape_attempts": 1})  # loads the operators
    cases = {"published {}, {}".format(*case): case for case in PUBLISHED}
    for name, (columns, escapes, theirs) in results.chosen(cases).items():
        began = time.perf_counter()
        order = accelerated_search_for_good_permutation(
            matrix, {"stripe_group_size": columns, "escape_attempts": escapes}
        )
        seconds, ours = time.perf_counter() - began, sum_after_2_to_4(matrix[:, order])
        results.add(name, {"kept": float(ours), "kept_by_nvidia": theirs, "seconds": round(seconds, 3)})


@torch.no_grad()
def resnet50(results: Results) -> None:
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50().cuda().eval()
    original = copy.deepcopy(model)
    ASP.init_model_for_pruning(model, verbosity=0)
    began = time.perf_counter()
    Permutation.permute_model(model)
    torch.cuda.synchronize()
    seconds, (permuted, _, missed) = time.perf_counter() - began, Permutation.get_permutation_stats()
    figures = {"seconds": round(seconds, 1), "permuted": len(permuted), "missed": len(missed)}
    ASP.reset()
    for label, net in (("plain", original), ("permuted", model)):
        matrices = [net.get_submodule(name).weight.movedim(1, -1).flatten(0, -2) for name in permuted + missed]
        kept, total = sum(map(sum_after_2_to_4, matrices)), sum(float(m.abs().sum()) for m in matrices)
        figures[f"kept_{label}"] = float(kept) / total
    x = torch.randn(2, 3, 64, 64, device="cuda", dtype=torch.float64)
    before, after = original.double()(x), model.double()(x)
    results.add("resnet50", figures | {"output_moved": float((after - before).norm() / before.norm())})


@torch.no_grad()
def inference(results: Results, width: int) -> None:
    """Microseconds a call in a loop, for an MLP block in float16."""
    if not (cases := results.chosen({f"inference {rows} {width}": rows for rows in ROWS})):
        return
    with torch.device("cuda"):
        dense = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).half()
    ASP.init_model_for_pruning(dense, verbosity=0, allow_permutation=False)
    ASP.compute_sparse_masks()
    ASP.reset()
    models = {"dense": dense, "sparse": copy.deepcopy(dense), "strided": copy.deepcopy(dense)}
    for key, contiguous in ("sparse", True), ("strided", False):
        to_semi_structured(models[key], 16, only_if_faster=False, contiguous=contiguous)
    for name, rows in cases.items():
        x = torch.randn(rows, width, device="cuda", dtype=torch.float16)
        results.add(name, {key: measure(lambda m=m, x=x: m(x), rounds=3, calls=5) for key, m in models.items()})


def main(results: Results) -> None:
    published(results)
    if results.wants("resnet50"):
        resnet50(results)
    for width in WIDTHS:
        inference(results, width)


if __name__ == "__main__":
    record(main, peers=["torchvision"])
