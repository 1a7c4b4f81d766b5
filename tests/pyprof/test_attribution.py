"""The operator and direction of what Functions, hooks and collectives launch."""

import contextlib

import torch

from support.pyprof import GpuTrace, output, pick, table, traced

NODE = "autograd::engine::evaluate_function: "
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)"


@contextlib.contextmanager
def node(trace, title, seq, forward_thread=1):
    facts = {"Sequence number": seq, "Fwd thread id": forward_thread}
    with trace.span("cpu_op", NODE + title, facts), trace.span("cpu_op", title, facts):
        yield


def charged(trace, folder, headers="Direction Op"):
    return [" ".join(cells) for cells in pick(table(trace.save(folder)), headers)]


def test_a_hook_is_not_charged_to_the_node_that_it_runs_in(tmp_path, one_rank):
    def step():
        y = torch.ones(4, requires_grad=True).exp()
        y.register_hook(lambda gradient: torch.distributed.all_reduce(gradient.neg()))
        y.sum().backward()

    ops = {row.name: row.operation.op for row in traced(step, tmp_path) if row.operation.context.direction == "bprop"}
    assert [ops[name] for name in ("aten::neg", "c10d::allreduce_", "aten::mul")] == ["neg", "allreduce_", "exp"]


def test_a_function_is_not_taken_for_an_operator_with_its_number(tmp_path):
    trace = GpuTrace()
    for seq, title in enumerate(("ScanBackward", "torch::autograd::CppNode<ops::(anonymous namespace)::Align>")):
        trace.call("relu", (8,), seq=seq)
        with node(trace, title, seq):
            trace.kernel("custom", 5)
    assert charged(trace, tmp_path) == ["fprop relu", "bprop Scan", "fprop relu", "bprop Align"]


def test_a_flow_leads_to_the_function_and_not_to_a_callee_of_the_same_tick(tmp_path):
    trace = GpuTrace()
    with trace.op("Scan", seq=3):
        trace.host -= 1
        trace.call("relu", (8,), seq=4)
    for phase, time in (("s", 0), ("f", trace.host + 1)):
        trace.events.append({"ph": phase, "cat": "fwdbwd", "id": 1, "pid": 1, "tid": 1, "ts": time})
    with node(trace, "ScanBackward", 3):
        trace.call("mul", (8,), (8,))
    assert charged(trace, tmp_path, "Op AltSeqId")[1] == "Scan -"


def test_threads_count_apart(tmp_path):
    trace = GpuTrace()
    for trace.tid, ops in ((1, "exp tanh relu"), (2, "log sin abs")):
        for seq, op in enumerate(ops.split()):
            trace.call(op, (8,), seq=seq)
    trace.tid = 3
    for seq, title, forward_thread in ((2, "OtherBackward0", 5), (1, "TanhBackward0", 6), (0, "OtherBackward0", 6)):
        with node(trace, title, seq, forward_thread):
            trace.call("mul", (8,), (8,))
    assert charged(trace, tmp_path)[6:] == ["bprop mul", "bprop tanh", "bprop exp"]


def test_an_operator_that_ended_in_the_tick_of_a_launch_did_not_make_it(tmp_path):
    with (trace := GpuTrace()).op("Scan"):
        trace.events.append({**trace.events[0], "name": "aten::zero_", "ts": trace.host, "dur": 0})
        trace.kernel("custom", 5)
    assert charged(trace, tmp_path, "Op TC") == ["Scan na"]


def test_an_external_id_counts_only_where_it_agrees_with_the_launches(tmp_path):
    for own_id, expected in ((1, "fprop relu"), (2, "na na")):
        trace = GpuTrace()
        trace.call("relu", (8,))
        trace.events[0]["args"]["External id"], trace.events[2]["args"]["External id"] = 1, own_id
        trace.events.append({**trace.events[2], "ts": trace.gpu, "args": {"External id": 1, "correlation": 99}})
        assert charged(trace, tmp_path) == ["fprop relu", expected]


def test_a_collective_outside_c10d_bears_no_other_operators_cost(tmp_path):
    trace = GpuTrace()
    with trace.op("aten::mm", (4, 4), (4, 4), seq=1):
        trace.kernel("sgemm", 5)
        trace.kernel(ALL_REDUCE, 50)
    with node(trace, "MmBackward0", 1), trace.op("nccl:all_reduce", (100,)):
        trace.kernel(ALL_REDUCE, 50)
    expected = ["fprop mm 128 96", "fprop AllReduce 0 0", "bprop AllReduce 0 200"]
    assert charged(trace, tmp_path, "Direction Op FLOPs Bytes") == expected


def test_the_direction_outside_nodes_follows_the_thread(tmp_path):
    trace = GpuTrace()
    trace.call("relu", (8,), seq=1)
    trace.tid = 2
    with node(trace, "ReluBackward0", 1):
        trace.call("mul", (8,), (8,))
    for trace.tid in (2, 3, 1):
        with trace.op("c10d::allreduce_"):
            trace.kernel(ALL_REDUCE, 100)
    assert charged(trace, tmp_path, "Direction") == ["fprop", "bprop", "bprop", "na", "fprop"]
    summary = output(trace.save(tmp_path), "--summary")
    assert (
        "updates 40.0%, backward 40.0%" in summary and "direction is unknown for 1 kernel (0.100 ms, 20.0%" in summary
    )
