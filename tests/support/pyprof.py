"""Helpers for pyprof's tests: fresh CPU traces, GPU traces written by hand, and the commands' output."""

import contextlib
import csv
import io
import json

from apex import pyprof
from apex.pyprof._read import load
from support import ROOT

H100_TRACE = ROOT / "tests" / "data" / "h100-trace-1.json.gz"
ALL_COLUMNS = "idx,seq,altseq,tid,layer,path,trace,dir,sub,mod,op,kernel,params,sil,tc,device,stream,grid,block,flops,bytes,roofline"  # noqa: E501
HALF, FLOAT = "c10::Half", "float"


def traced(function, folder, **options):
    with pyprof.profile(folder / "trace.json", **options):
        function()
    return load(str(folder / "trace.json"))


def output(*arguments, command=pyprof.prof.prof):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        command.main(list(map(str, arguments)))
    return stream.getvalue()


def parsed(file):
    return output(file, command=pyprof.parse.parse)


def table(file, *arguments):
    """The rows as dicts by header: of every column, unless the arguments say otherwise."""
    return list(csv.DictReader(io.StringIO(output(file, "--csv", *(arguments or ("-c", ALL_COLUMNS))))))


def pick(rows, headers):
    return [tuple(row[header] for header in headers.split()) for row in rows]


class GpuTrace:
    """Builds a trace in PyTorch's layout. Times are microseconds. The GPU runs kernels back to back, but for `gap`."""

    def __init__(self, card="NVIDIA H100 80GB HBM3"):
        self.events, self.card, self.host, self.gpu, self.tid = [], card, 0, 10**6, 1

    @contextlib.contextmanager
    def span(self, category, name, facts=None):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": self.tid, "ts": self.host}
        self.events.append(event := {**event, "args": facts or {}})
        self.host += 1
        yield
        self.host += 1
        event["dur"] = self.host - event["ts"]

    def op(self, name, *arguments, dtype=HALF, seq=None):
        """A tuple is a tensor's shape. Anything else is a scalar, or a list of them."""
        facts = {
            "Input Dims": [list(a) if type(a) is tuple else [] for a in arguments],
            "Input type": [{tuple: dtype, list: "ScalarList"}.get(type(a), "Scalar") for a in arguments],
            "Concrete Inputs": ["" if type(a) is tuple or a is None else str(a) for a in arguments],
        }
        return self.span("cpu_op", name, facts if seq is None else {**facts, "Sequence number": seq})

    def kernel(self, name, duration, gap=0, category="kernel"):
        facts = {"correlation": len(self.events), "device": 0, "stream": 7, "grid": [4, 2, 1], "block": [128, 1, 1]}
        with self.span("cuda_runtime", "cudaLaunchKernel", {"correlation": facts["correlation"]}):
            times = {"ts": self.gpu + gap, "dur": duration}
            self.events.append({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 7, **times, "args": facts})
        self.gpu += gap + duration

    def call(self, names, *arguments, kernel="elementwise_kernel", duration=100, gap=0, **options):
        """Operators that call each other, the last of which launches one kernel."""
        with contextlib.ExitStack() as stack:
            for name in names.split():
                stack.enter_context(self.op(f"aten::{name}", *arguments, **options))
            self.kernel(kernel, duration, gap)

    def save(self, folder):
        trace = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": self.card}], "traceEvents": self.events}
        (folder / "gpu.json").write_text(json.dumps(trace, indent=1))
        return folder / "gpu.json"
