"""fp8 layers beside bfloat16 ones, forward and backward, and the tokens from which apex.optimize chooses them.

    python -m benchmarks.ops.nn_float8

Times are the device's, in microseconds. A cast's floor is its bytes over the card's copy bandwidth.
"""

import torch
import torch.nn.functional as F

from apex._kernels.float8 import casts
from apex._ops.float8.memory import NO_CAST
from apex._ops.float8.products import format_for
from apex._optimize.float8_rule import gaining_tokens
from apex._optimize.patterns.float8 import mlp_in_float8
from apex.nn.functional import float8_linear, gated_mlp
from benchmarks.harness.timing import both_ways, measure, randn
from benchmarks.ops.speed import copy_bandwidth

LINEARS = [(1024, 1024), (2048, 2048), (3072, 2048), (4096, 4096)]
MLPS = [(3072, 1024), (8192, 2048), (14336, 4096)]
SEPARATE = {"down_bias": None, "form": "separate", "activation": "silu", "transposed": False}


def cast_cases(tokens=8192, features=2048, hidden=8192):
    """For each: the call, and its bytes."""
    x, first, dh = randn(tokens, features), randn(tokens, 2 * hidden), randn(tokens, hidden)
    narrow, wide = format_for(x.device, False), format_for(x.device, True)
    guesses, scale = x.new_zeros(8, dtype=torch.int32), x.new_ones((), dtype=torch.float32)

    def by_tensor(source, *wanted):
        return lambda: casts.cast_by_tensor([source], 0, narrow, (*wanted, False), (guesses, 0), NO_CAST)

    before = dh, first, "gate_first", "silu", narrow.dtype, scale, wide, (True, True, False), (guesses, 1)
    return {
        "input, both ways": (by_tensor(x, True, True), 4 * x.numel()),
        "weight": (by_tensor(dh, True, False), 3 * dh.numel()),
        "weight, turned": (by_tensor(dh, False, True), 3 * dh.numel()),
        "hidden": (lambda: casts.cast_hidden(first, "gate_first", "silu", narrow, (guesses, 2)), 5 * dh.numel()),
        "its gradient": (lambda: casts.cast_before_hidden(*before), 11 * dh.numel()),
    }


def compare(name, layers, shapes, functions):
    weights = [(randn(*shape) * 0.02).requires_grad_() for shape in shapes]
    for tokens in 2048, 8192:
        x = randn(tokens, layers[0][1])
        steps = {key: both_ways(lambda x, f=f: f(x, *weights), x, *weights) for key, f in functions.items()}
        times = [f"{key} {measure(step, 3, 4)['gpu']:.0f}" for key, step in steps.items()]
        print(f"{name} {layers[-1]}, {tokens} tokens", *times, f"chosen from {gaining_tokens(layers)[0]}", sep=" | ")


def main():
    bandwidth = copy_bandwidth()
    for name, (call, size) in cast_cases().items():
        print(f"cast of {name}: floor {size / bandwidth:.0f} | ours {measure(call)['gpu']:.0f}")
    linears = {"bf16": F.linear, "fp8": float8_linear, "by row": lambda *t: float8_linear(*t, scaling="row")}
    for shape in LINEARS:
        compare("linear", [shape], [shape], linears)
    mlps = {"bf16": gated_mlp, "fp8": lambda *t: mlp_in_float8(0, 2**31, *t, None, None, **SEPARATE)}
    for hidden, features in MLPS:
        shapes = [(hidden, features), (hidden, features), (features, hidden)]
        compare("gated MLP", [(2 * hidden, features), shapes[2]], shapes, mlps)


if __name__ == "__main__":
    main()
