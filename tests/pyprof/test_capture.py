"""`profile`, the runner, `nvtx.init` and `nvtx.wrap`, and what rows say about where they came from."""

import copy
import gzip
import json
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.cuda.nvtx import range_pop, range_push
from torch.utils.checkpoint import checkpoint

from apex import pyprof
from apex.pyprof._calls import TensorSpec, read_marker
from apex.pyprof._read import load
from support import run_python, torchscript
from support.pyprof import traced

X = torch.rand(4, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])

    def forward(self, x, recompute=False):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        return x


def products(rows):
    return [row.operation.context for row in rows if row.operation.family == "product"]


def test_backward_rows_take_their_forward_calls_place(tmp_path):
    net = Net()

    def step():
        net(X).sum().backward()

    found = products(traced(step, tmp_path))
    assert [(c.direction, c.layer[-1]) for c in found] == [
        ("fprop", "0"),
        ("fprop", "1"),
        *[("bprop", n) for n in "110"],
    ]
    assert found[0]._replace(direction="bprop", alt_seq=(), nodes=()) == found[-1]._replace(alt_seq=(), nodes=())
    assert (found[0].mods, found[0].ops, found[0].layer) == (
        ("torch.nn.functional",),
        ("linear",),
        ("Net", "blocks", "0"),
    )
    places = [place.rpartition("/")[2] for place in found[0].trace]
    assert f"test_capture.py:{step.__code__.co_firstlineno}" in places
    assert places[-1] == f"test_capture.py:{Net.forward.__code__.co_firstlineno}"


def test_a_recomputed_layer_keeps_its_own_name(tmp_path):
    net = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
    step = lambda: checkpoint(net, X, use_reentrant=False).sum().backward()  # noqa: E731
    step()
    found = products(traced(step, tmp_path))
    assert [(c.direction[0], *c.ops, c.layer[-1]) for c in found[:4]] == [(d, "linear", n) for d in "fb" for n in "02"]


def test_models_of_one_class_are_told_apart_and_hooks_are_removed(tmp_path):
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    assert [c.layer for c in products(traced(lambda: first(second(first(X))), tmp_path))] == [
        ("Linear",),
        ("Linear_2",),
        ("Linear",),
    ]
    assert not nn.modules.module._global_forward_hooks and not nn.modules.module._global_forward_pre_hooks


def test_row_times_add_up_to_the_outermost_operators(tmp_path):
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
    rows = traced(lambda: (net(X).sort()[0].sum().backward(), optimizer.step()), tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    total = until = 0
    for start, duration in sorted((e["ts"], -e["dur"]) for e in events if e.get("cat") == "cpu_op"):
        if start > until:
            total, until = total - round(duration * 1000), start - duration - 0.002
    assert sum(row.duration for row in rows) == total
    assert {row.operation.context.direction for row in rows if row.operation.context.optimizer == "AdamW"} == {"fprop"}


@pytest.mark.parametrize("name", ["plain", 'a "quoted" \\ name', "слой 層", "<b>%41", "tab\there"])
def test_labels_nest_and_any_name_survives(tmp_path, name):
    layer = nn.Linear(6, 6)

    def step():
        range_push(f"layer:{name}")
        with torch.cuda.nvtx.range("not a label"), torch.cuda.nvtx.range("layer:inner"):
            y = layer(X)
        range_pop()
        layer(y)
        started = torch.cuda.nvtx.range_start("layer:started")
        layer(y)
        torch.cuda.nvtx.range_end(started)

    found = products(traced(step, tmp_path))
    assert [c.layer for c in found] == [(name, "inner"), (), ("started",)]
    assert found[0].path == ("Linear",)
    json.loads((tmp_path / "trace.json").read_text())


def test_a_plain_trace_is_read_with_quotes_in_a_name_and_without_shapes(tmp_path):
    layer = nn.Linear(6, 6)
    with torch.profiler.profile(with_stack=True) as profiler, torch.profiler.record_function('layer:say "hi", "x'):
        layer(X)
    profiler.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    (row,) = load(str(tmp_path / "trace.json.gz"))
    (label,) = row.operation.context.layer
    assert label in ('say "hi", "x', "say 'hi', 'x")  # PyTorch 2.14 writes the second
    assert row.operation.context.path == ("Linear_0",)
    assert (row.operation.op, row.flops) == ("linear", 0)


def test_init_shows_nvtx_ranges_to_any_profiler(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda.nvtx, "_nvtx", torch.cuda.nvtx._nvtx)
    add = torch.Tensor.add
    pyprof.nvtx.init()
    traced(X.sum, tmp_path)  # which must not undo it
    with torch.profiler.profile() as profiler, torch.cuda.nvtx.range("layer:a"):
        X.sum()
    assert "layer:a" in [event.name for event in profiler.events()]
    assert torch.Tensor.add is add


def test_windows_are_joined_and_a_label_may_span_them(tmp_path):
    weights = [torch.rand(6, width, requires_grad=True) for width in (1, 2, 3)]

    def run():
        with torch.autograd.profiler.emit_nvtx(), torch.cuda.nvtx.range("layer:all"):
            for number, weight in enumerate(weights):
                if number != 1:
                    torch.cuda.profiler.start()
                with torch.cuda.nvtx.range(f"layer:{number}"):
                    y = X.mm(weight)
                y.sum().backward()
                torch.cuda.cudart().cudaProfilerStop()

    assert [c.layer for c in products(traced(run, tmp_path, from_start=False))] == [("all", n) for n in "0022"]
    assert len(products(traced(run, tmp_path))) == 6
    with pytest.warns(UserWarning, match="never called"):
        assert traced(X.sum, tmp_path, from_start=False) == []


def test_an_exception_leaves_a_trace_and_nothing_else(tmp_path):
    patched = lambda: (torch.cuda.profiler.start, torch.cuda.nvtx._nvtx, torch.autograd.profiler.emit_nvtx.__enter__)  # noqa: E731
    before, layer = patched(), nn.Linear(6, 6)
    with pytest.raises(RuntimeError, match="shapes"), pyprof.profile(tmp_path / "trace.json.gz"):
        layer(layer(X).t())
    assert patched() == before
    assert [file.name for file in tmp_path.iterdir()] == ["trace.json.gz"]
    assert gzip.decompress((tmp_path / "trace.json.gz").read_bytes())
    assert products(load(str(tmp_path / "trace.json.gz")))[0].layer == ("Linear",)


def test_a_bad_path_or_a_second_profiler_is_refused_before_the_work(tmp_path):
    for path, cause in ((tmp_path / "missing" / "trace.json", "does not exist"), (tmp_path, "is a folder")):
        with pytest.raises(OSError, match=cause), pyprof.profile(path):
            pytest.fail("the block ran")
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="already running"), pyprof.profile(tmp_path / "t"):
        pytest.fail("the block ran")


def test_a_compiled_model_runs_whole_and_is_not_compiled_again(tmp_path):
    graphs = []
    net = torch.compile(Net(), backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    net(X)
    rows = traced(lambda: net(X).sum().backward(), tmp_path)
    assert sum(row.flops for row in rows if row.operation.family == "product") == 5 * 2 * 4 * 6 * 6
    assert len(graphs) == 1
    traced(lambda: net(X[:3]), tmp_path, stacks=False)
    assert len(graphs) == 2


def test_wrap_keeps_results_and_names_the_call(tmp_path):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    class Owner:
        def method(self, x):
            return x * 2

        @classmethod
        def make(cls, x):
            assert cls is Child
            return x * 2

    class Child(Owner):
        pass

    extension, instance = types.ModuleType("extension"), nn.Linear(6, 6)
    extension.scale = lambda x, by, note: x * by
    scripted = torchscript.trace(nn.ReLU(), X) if torchscript.EXISTS else nn.ReLU()
    owners = [Double, Owner, Owner, extension, extension, instance, scripted]
    for owner, name in zip(owners, ["forward", "method", "make", "scale", "scale", "forward", "forward"]):
        pyprof.nvtx.wrap(owner, name)

    def step():
        leaf = X.detach().requires_grad_()
        results = [Double.apply(leaf), Owner().method(X), Child.make(X), extension.scale(X, 2, note='it\'s "é"')]
        results[0].backward(X)
        assert all(torch.equal(result, X + X) for result in (*results, leaf.grad))
        assert torch.equal(scripted(X), X) and torch.equal(instance(X), F.linear(X, instance.weight, instance.bias))

    step()
    contexts = {(row.operation.mod, row.operation.op): row.operation.context for row in traced(step, tmp_path)}
    wanted = ["Double.forward", "Owner.method", "Owner.make", "extension.scale", "Linear.forward", "ReLU.forward"]
    assert set(wanted) <= {".".join(key) for key in contexts}
    context = contexts["extension", "scale"]
    call = read_marker(str(context.markers[0]))
    assert (call.args, call.keywords) == ((TensorSpec((4, 6), "float32"), 2), {"note": 'it\'s "é"'})
    assert context.mods.count("extension") == 1
    assert read_marker(str(contexts["Double", "forward"].markers[0])).args == (TensorSpec((4, 6), "float32"),)
    twin = copy.deepcopy(instance).requires_grad_(False)
    twin.bias += 1
    assert torch.equal(twin(X * 0)[0], twin.bias)


def test_wrap_closes_its_range_after_an_exception_and_refuses_what_is_not_callable(tmp_path):
    owner = types.SimpleNamespace(fail=lambda x: x[99], number=3)
    pyprof.nvtx.wrap(owner, "fail")

    def step():
        with pytest.raises(IndexError):
            owner.fail(X)
        X.tanh()

    assert traced(step, tmp_path)[-1].operation.context.ops == ("tanh",)
    with pytest.raises(TypeError, match="only a callable"):
        pyprof.nvtx.wrap(owner, "number")
    with pytest.raises(AttributeError, match="missing"):
        pyprof.nvtx.wrap(owner, "missing")


SCRIPT = """
import os, sys, torch, apex, neighbour
apex.pyprof.nvtx.init()
assert __name__ == "__main__" and sys.argv[1:] == ["-o", "--help"]
os.chdir("..")
with torch.autograd.profiler.emit_nvtx():
    for step in range(3):
        if step == 2:
            torch.cuda.profiler.start()
        torch.cuda.nvtx.range_push(f"layer:{step}")
        torch.ones(2, 3).mm(torch.ones(3, 4))
        torch.cuda.nvtx.range_pop()
sys.exit(5)
"""


def test_the_runner_takes_an_unchanged_script(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").touch()
    (tmp_path / "code" / "net.py").write_text(SCRIPT)
    options = ["-f", "-o", "net.%q{RANK}.json", "--profile-from-start", "off"]
    done = run_python("-m", "apex.pyprof", *options, "code/net.py", "-o", "--help", cwd=tmp_path, RANK="3")
    assert done.returncode == 5, done.stderr
    (context,) = products(load(str(tmp_path / "net.3.json")))
    assert context.layer == ("2",)
    assert [place.rpartition("/")[2].partition(":")[0] for place in context.trace] == ["net.py"]
