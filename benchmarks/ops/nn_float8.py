"""fp8 layers beside bfloat16 ones, forward and backward, and the tokens from which apex.optimize chooses them.

Times are the device's, in microseconds. A cast's floor is its bytes over the card's copy bandwidth.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from apex._kernels.float8 import casts
from apex._ops.float8.memory import NO_CAST
from apex._ops.float8.products import format_for
from apex._optimize.float8_rule import gaining_tokens
from apex._optimize.patterns.float8 import mlp_in_float8
from apex.nn.functional import float8_linear, gated_mlp
from benchmarks.harness.results import Results, record
from benchmarks.harness.timing import both_ways, copy_bandwidth, measure, randn

Shape = tuple[int, int]
TOKENS = (2048, 8192)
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


def compare(
    results: Results, name: str, layers: list[Shape], shapes: list[Shape], functions: dict[str, Callable[..., Any]]
) -> None:
    weights = [(randn(*shape) * 0.02).requires_grad_() for shape in shapes]
    for case, tokens in results.chosen({f"{name}, {tokens} tokens": tokens for tokens in TOKENS}).items():
        x = randn(tokens, layers[0][1])
        steps = {key: both_ways(lambda x, f=f: f(x, *weights), x, *weights) for key, f in functions.items()}
        times = {key: {"gpu": measure(step, 3, 4)["gpu"]} for key, step in steps.items()}
        least, most = gaining_tokens(layers)
        results.add(case, times | ({"chosen_from": least} if least <= most else {}))


def main(results: Results) -> None:
    bandwidth = copy_bandwidth(results)
    for name, (call, size) in results.chosen({f"cast of {name}": case for name, case in cast_cases().items()}).items():
        time, floor = measure(call)["gpu"], size / bandwidth
        results.add(name, {"floor": round(floor, 1), "gpu": time, "over_floor": round(time / floor, 3)})
    linears = {"bf16": F.linear, "fp8": float8_linear, "by row": lambda *t: float8_linear(*t, scaling="row")}
    for outputs, features in LINEARS:
        shapes = [(outputs, features)]
        compare(results, f"linear, {features} to {outputs}", shapes, shapes, linears)
    mlps = {"bf16": gated_mlp, "fp8": lambda *t: mlp_in_float8(0, 2**31, *t, None, None, **SEPARATE)}
    for hidden, features in MLPS:
        shapes = [(hidden, features), (hidden, features), (features, hidden)]
        compare(results, f"gated MLP, {features} to {hidden}", [(2 * hidden, features), shapes[2]], shapes, mlps)


if __name__ == "__main__":
    record(main)
