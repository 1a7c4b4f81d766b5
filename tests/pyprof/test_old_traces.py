"""Traces of PyTorch 1.8 to 2.0.

The stored ones are of 1.8.1 and 1.9.1 on a CPU: a step of `net` under the label "net", then a Function named Cube and
cross entropy under a range named "forward", backward and SGD.
"""

import pytest
import torch
from torch import nn

from apex.pyprof._read import load
from support import ROOT
from support.pyprof import GpuTrace, output, parsed, pick, table, traced

X, WEIGHT, RESULT = (8, 16, 10, 10), (32, 16, 3, 3), (8, 32, 5, 5)
FLOPS = 2 * 8 * 32 * 5 * 5 * 16 * 3 * 3


def stored(version):
    return ROOT / "tests" / "data" / f"torch-{version}-trace-1.json.gz"


def net():
    first = (nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=2, bias=False))
    return nn.Sequential(*first, nn.MaxPool2d(2), nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(784, 10))


def totals(rows, column):
    kinds = [(family, direction) for family in ("convolution", "product") for direction in ("fprop", "bprop")]
    costs = [((row.operation.family, row.operation.context.direction), getattr(row, column)) for row in rows]
    return [sum(cost for own, cost in costs if own == kind) for kind in kinds]


@pytest.mark.parametrize("version", ["1.8", "1.9"])
def test_a_stored_trace_costs_what_the_same_step_does_today(tmp_path, version):
    model, rows = net(), load(str(stored(version)))
    today = traced(lambda: model(torch.randn(4, 3, 32, 32)).sum().backward(), tmp_path)
    assert totals(rows, "flops") == totals(today, "flops") and all(totals(rows, "flops"))
    assert totals(rows, "bytes") == (totals(today, "bytes") if version == "1.9" else [0] * 4)
    directions = "".join(row.operation.context.direction[0] for row in rows)
    assert set(directions.strip("f")) == {"b"}
    assert {row.operation.op for row in rows} & {"Cube", "forward", "na"} == {"Cube"}
    assert {row.operation.context.optimizer for row in rows} == {"", "SGD"}
    assert {row.operation.context.layer for row in rows} == {(), ("net",)}
    (tmp_path / "net.dict").write_text(parsed(stored(version)))
    assert table(tmp_path / "net.dict") == table(stored(version))


def test_without_dtypes_there_are_no_bytes_and_no_roofline():
    rows = table(stored("1.8"), "--summary", "--card", "T4")
    assert set(pick(rows, "Bytes Efficiency")) == {("unknown", "-")}


def old(trace, name, *shapes, seq=None, forward_thread=0):
    facts = {"Input Dims": [*map(list, shapes), []], "Input type": [*["float"] * len(shapes), "GenericList"]}
    numbers = {} if seq is None else {"Sequence number": seq, "Fwd thread id": forward_thread}
    return trace.span("Operator", name, facts | numbers)


def forward(trace, seq):
    with old(trace, "aten::conv2d", X, WEIGHT, seq=seq), old(trace, "aten::cudnn_convolution", X, WEIGHT, seq=seq):
        trace.kernel("scudnn", 10)


def test_cudnns_convolutions_are_told_apart_by_their_numbers(tmp_path):
    trace = GpuTrace()
    for seq in (1, 2, 3):
        forward(trace, seq)
    trace.tid = 2
    for seq, result in ((2, (8, 32, 10, 10)), (1, RESULT)):
        with (
            old(trace, "CudnnConvolutionBackward", result, seq=seq, forward_thread=1),
            old(trace, "aten::cudnn_convolution_backward", X, result, WEIGHT),
        ):
            for part in ("input", "weight")[2 - seq :]:
                with old(trace, f"aten::cudnn_convolution_backward_{part}", result):
                    trace.kernel(part, 10)
    file = trace.save(tmp_path)
    expected = [("fprop", 1), ("fprop", 4), ("fprop", 0), ("bprop", 4), ("bprop", 4), ("bprop", 1)]
    assert pick(table(file), "Op Direction FLOPs") == [("conv2d", way, str(n * FLOPS)) for way, n in expected]
    assert "unknown for 1 kernel (0.010 ms, 16.7% of the time)" in output(file, "--summary")


@pytest.mark.parametrize(("reached", "gradients"), [((), 2), ((WEIGHT,), 1), ((WEIGHT, X), 2)])
def test_one_operator_for_both_gradients_counts_those_that_reach_a_node(tmp_path, reached, gradients):
    forward(trace := GpuTrace(), 1)
    with (
        old(trace, "ConvolutionBackward0", RESULT, seq=1, forward_thread=1),
        old(trace, "aten::convolution_backward", RESULT, X, WEIGHT),
    ):
        trace.kernel("wgrad", 10)
    for shape in reached:
        with old(trace, "torch::autograd::AccumulateGrad", shape):
            pass
    assert pick(table(trace.save(tmp_path)), "FLOPs") == [(str(FLOPS),), (str(gradients * FLOPS),)]
