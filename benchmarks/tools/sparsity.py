"""Time the permutation search, and semi-structured inference beside dense, on a GPU.

python -m benchmarks.tools.sparsity [published] [resnet50] [inference]

`resnet50` needs torchvision. Its weights are those of a fresh model.
"""

import argparse
import copy
import time

import numpy as np
import torch
from torch import nn

from apex.contrib.sparsity import ASP, to_semi_structured
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.permutation_search_kernels import accelerated_search_for_good_permutation, sum_after_2_to_4
from benchmarks.harness.timing import measure

# Columns in a group, escapes, and the magnitude that NVIDIA Apex publishes for them.
PUBLISHED = [(8, 0, 2919.757), (8, 100, 2919.758), (12, 0, 2921.947)]


def published():
    matrix = torch.from_numpy(np.random.RandomState(1).rand(128, 64)).float().cuda()
    accelerated_search_for_good_permutation(matrix[:8, :16], {"escape_attempts": 1})  # loads the operators
    for columns, escapes, theirs in PUBLISHED:
        began = time.perf_counter()
        order = accelerated_search_for_good_permutation(
            matrix, {"stripe_group_size": columns, "escape_attempts": escapes}
        )
        seconds, ours = time.perf_counter() - began, sum_after_2_to_4(matrix[:, order])
        print(f"{columns} columns, {escapes} escapes: {ours:.3f} (NVIDIA {theirs}) in {seconds:.2f} s", flush=True)


@torch.no_grad()
def resnet50():
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50().cuda().eval()
    original = copy.deepcopy(model)
    ASP.init_model_for_pruning(model, verbosity=0)
    began = time.perf_counter()
    Permutation.permute_model(model)
    torch.cuda.synchronize()
    seconds, (permuted, _, missed) = time.perf_counter() - began, Permutation.get_permutation_stats()
    print(f"resnet50: {seconds:.1f} s, {len(permuted)} layers permuted, missed {missed}", flush=True)
    ASP.reset()
    for label, net in (("plain", original), ("permuted", model)):
        matrices = [net.get_submodule(name).weight.movedim(1, -1).flatten(0, -2) for name in permuted + missed]
        kept, total = sum(map(sum_after_2_to_4, matrices)), sum(float(m.abs().sum()) for m in matrices)
        print(f"  {label} 2:4 keeps {kept / total:.2%} of the magnitude")
    x = torch.randn(2, 3, 64, 64, device="cuda", dtype=torch.float64)
    before, after = original.double()(x), model.double()(x)
    print(f"  the float64 output moved by {(after - before).norm() / before.norm():.1e} of its norm", flush=True)


@torch.no_grad()
def inference():
    print("MLP block, float16, us a call. width, rows: dense, sparse, sparse with contiguous=False")
    for width in (1024, 4096, 8192):
        with torch.device("cuda"):
            dense = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).half()
        ASP.init_model_for_pruning(dense, verbosity=0, allow_permutation=False)
        ASP.compute_sparse_masks()
        ASP.reset()
        models = [dense, copy.deepcopy(dense), copy.deepcopy(dense)]
        for model, contiguous in zip(models[1:], (True, False)):
            to_semi_structured(model, 16, only_if_faster=False, contiguous=contiguous)
        for rows in (16, 2048, 8192):
            x = torch.randn(rows, width, device="cuda", dtype=torch.float16)
            times = [measure(lambda m=model, x=x: m(x), rounds=3, calls=5)["loop"] for model in models]
            print(f"{width}, {rows}:", *(f"{us:.0f} ({us / times[0]:.2f})" for us in times), flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (published, resnet50, inference)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="|".join(cases))
    names = parser.parse_args().cases or list(cases)
    if not cases.keys() >= set(names):
        parser.error(f"the cases are {', '.join(cases)}")
    for name in names:
        cases[name]()
