"""The MLPs of `apex.nn`, forward and backward, beside their peers. Exits with 1 if one is ahead, or a floor missed.

    python -m benchmarks.ops.nn_mlps [REGEX] [--with apex,torch,compile,liger]

Times are the device's, in microseconds, products included. "passes" is our kernels between the products alone, and
their floor is their bytes over the card's copy bandwidth. "keeps" is the memory held from forward to backward.
"""

import argparse
import re
import sys

import torch
import torch.nn.functional as F

from apex._kernels.elementwise import mlp as kernels
from apex.nn.functional import gated_mlp, mlp
from benchmarks.harness.timing import both_ways, measure, randn
from benchmarks.ops.side_by_side import IMPLEMENTATIONS, device_times
from benchmarks.ops.speed import copy_bandwidth

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
# the form, the activation, and the numbers of rows, features and hidden features. Plain ones have biases
CASES = [
    ("separate", "silu", 8192, 2048, 8192),
    ("separate", "silu", 8192, 1024, 3072),
    ("separate", "gelu_tanh", 8192, 2304, 9216),
    ("plain", "gelu", 16384, 1024, 4096),
    ("plain", "gelu_tanh", 16384, 768, 3072),
]


def function_of(impl, form, activation):
    act = ACTIVATIONS[activation]
    if impl == "apex":
        return lambda *tensors: (mlp if form == "plain" else gated_mlp)(*tensors, activation=activation)
    if form == "plain":
        return None if impl == "liger" else lambda x, up, b, down, c: F.linear(act(F.linear(x, up, b)), down, c)
    if impl != "liger":
        return lambda x, gate, up, down: F.linear(act(F.linear(x, gate)) * F.linear(x, up), down)
    from liger_kernel.transformers.functional import liger_geglu, liger_swiglu

    between = liger_swiglu if activation == "silu" else liger_geglu
    return lambda x, gate, up, down: F.linear(between(F.linear(x, gate), F.linear(x, up)), down)


def build(impl, form, activation, rows, features, hidden):
    """The step, and the bytes that it keeps."""
    if not (function := function_of(impl, form, activation)):
        return None
    second = (
        [(hidden,), (features, hidden), (features,)] if form == "plain" else [(hidden, features), (features, hidden)]
    )
    weights = [(randn(*shape) * 0.02).requires_grad_() for shape in [(hidden, features), *second]]
    function = torch.compile(function, dynamic=False) if impl == "compile" else function
    step = both_ways(lambda x: function(x, *weights), x := randn(rows, features), *weights)
    before = torch.cuda.memory_allocated()
    y = function(x, *weights)
    return step, torch.cuda.memory_allocated() - before - y.nbytes


def passes(form, activation, rows, features, hidden):
    """Their time, and their bytes."""
    first, dh, is_plain = randn(rows, hidden), randn(rows, hidden), form == "plain"
    second, dy = (None, randn(rows, features)) if is_plain else (randn(rows, hidden), None)

    def step():
        kernels.forward(first, second, form, activation)
        kernels.backward(dh, first, second, dy, form, activation, True, is_plain, False)

    return measure(step)["gpu"], 6 * first.nbytes + dy.nbytes if is_plain else 9 * first.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regex", nargs="?", default="")
    parser.add_argument("--with", dest="impls", default=IMPLEMENTATIONS)
    options = parser.parse_args()
    names = {(build, *case): name for case in CASES if re.search(options.regex, name := " ".join(map(str, case)))}
    impls, has_missed = options.impls.split(","), False
    results, bandwidth = device_times(list(names), impls), copy_bandwidth()
    for case, name in names.items():
        found, (time, size) = {i: results[case, i] for i in impls if (case, i) in results}, passes(*case[1:])
        line = [f"{impl} {whole:.0f}, keeps {kept / 2**20:.0f} MiB" for impl, (whole, kept) in found.items()]
        print(f"{name:36} passes {time:.0f} ({time * bandwidth / size:.2f})", *line, sep=" | ", flush=True)
        has_missed |= time * bandwidth / size > 1.1 or found.get("apex", (0,)) > min(found.values())
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
