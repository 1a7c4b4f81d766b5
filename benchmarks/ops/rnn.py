"""Time apex.RNN's LSTM beside nn.LSTM, forward and backward, on a GPU.

    python -m benchmarks.ops.rnn

Times are microseconds in a loop, as in speed.py. The exit status is 1 if ours takes over 1.1 times as long.
"""

import sys

import torch

import apex.RNN
from benchmarks.harness.timing import FP16, both_ways, measure, randn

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

    calls = both_ways(run_ours, x, *ours.parameters()), both_ways(run_theirs, x, *theirs.parameters())
    # In turn, since the host's speed drifts.
    rounds = [[measure(call, rounds=1, calls=10)["loop"] for call in calls] for _ in range(7)]
    return [min(times) for times in zip(*rounds)]


def main():
    ratios = []
    print("steps, batch, width, layers, dtype: apex, nn.LSTM, ratio")
    for shape in SHAPES:
        for dtype in (FP16, torch.float32):
            ours, theirs = compare(*shape, dtype)
            ratios.append(ours / theirs)
            print(f"{shape} {dtype}: {ours:.0f} {theirs:.0f} {ratios[-1]:.2f}", flush=True)
    return int(max(ratios) > 1.1)


if __name__ == "__main__":
    sys.exit(main())
