"""The MLPs of `apex.nn`, forward and backward, beside their peers. None may be ahead.

Times are the device's, in microseconds, products included. `passes` is our kernels between the products alone, which
may take 1.1 of their bytes over the card's copy bandwidth. `kept_MiB` is the memory held from forward to backward.
"""

import torch
import torch.nn.functional as F

from apex._kernels.elementwise import mlp as kernels
from apex.nn.functional import gated_mlp, mlp
from benchmarks.harness.results import Results, over_best_peer, record
from benchmarks.harness.timing import both_ways, copy_bandwidth, measure, randn
from benchmarks.ops.side_by_side import side_by_side
from benchmarks.ops.speed import IMPLEMENTATIONS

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


def name_of(form: str, activation: str, *sizes: int) -> str:
    return " ".join(["gated"] * (form != "plain") + [activation, *map(str, sizes)])


def main(results: Results, impls: list[str]) -> None:
    bandwidth, cases = copy_bandwidth(results), results.chosen({name_of(*case): (build, *case) for case in CASES})
    for name, figures in side_by_side(cases, impls):
        for found in figures.values():
            if isinstance(found, dict):
                found["kept_MiB"] = found.pop("bytes") / 2**20
        results.add(name, figures)
        results.hold(name, "device time over the fastest peer's", over_best_peer(figures, "gpu"), 1)
    for name, (_, *case) in cases.items():
        time, size = passes(*case)
        results.add(name, {"passes": {"gpu": time, "over_floor": round(share := time * bandwidth / size, 3)}})
        results.hold(name, "the passes' time over their floor", share, 1.1)


if __name__ == "__main__":
    record(main, peers=["liger-kernel"], impls=IMPLEMENTATIONS)
