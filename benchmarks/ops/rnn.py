"""Time apex.RNN's LSTM beside nn.LSTM, forward and backward, on a GPU.

Times are microseconds, as in speed.py, but the least of seven turns. In a loop, ours may take 1.1 times as long.
"""

import torch

import apex.RNN
from benchmarks.harness.results import Results, over_best_peer, record
from benchmarks.harness.timing import FP16, alternately, both_ways, randn

SHAPES = [(35, 20, 256, 2), (70, 64, 1024, 3), (128, 128, 2048, 1), (1, 16, 1024, 2)]  # steps, batch, width, layers


def compare(steps, batch, width, layers, dtype):
    """Both carry their state from call to call, as a language model does."""
    x = randn(steps, batch, width, dtype=dtype)
    ours, theirs = apex.RNN.LSTM(width, width, layers).to(x), torch.nn.LSTM(width, width, layers).to(x)
    state = None

    def run_ours(x):
        output, _ = ours(x)
        ours.detach_hidden()
        return output

    def run_theirs(x):
        nonlocal state
        output, (h, c) = theirs(x, state)
        state = h.detach(), c.detach()
        return output

    calls = {
        "apex": both_ways(run_ours, x, *ours.parameters()),
        "torch": both_ways(run_theirs, x, *theirs.parameters()),
    }
    return alternately(calls, turns=7, summary=min, rounds=1, calls=10)


def main(results: Results) -> None:
    dtypes = {"float16": FP16, "float32": torch.float32}
    cases = {", ".join([*map(str, shape), name]): (*shape, dtypes[name]) for shape in SHAPES for name in dtypes}
    for name, case in results.chosen(cases).items():
        share = over_best_peer(figures := compare(*case), "loop")
        results.add(name, figures | {"share": share})
        results.hold(name, "loop time over nn.LSTM's", share, 1.1)


if __name__ == "__main__":
    record(main)
