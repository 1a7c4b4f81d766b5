"""A private name that has gone costs speed and one warning."""

import types

import pytest
import torch

from apex._runtime.torch_private import shortcuts
from support import run_python

PROGRAM = """
import os, sys, warnings, torch, torch._dynamo
owner, name = {owner}, "{name}"
kept = getattr(owner, name)
delattr(owner, name)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    if owner is os.environ:  # which cannot itself do without
        os.environ = type("Plain", (dict,), {{}})({{os.fsdecode(k): os.fsdecode(v) for k, v in kept.items()}})
        setattr(owner, name, kept)
    from apex.normalization import FusedLayerNorm
    from apex.optimizers import FusedSGD
assert sum(name in str(warning.message) for warning in caught) == 1
device = "cuda" if torch.cuda.is_available() else "cpu"
ours, theirs = FusedLayerNorm(8).to(device), torch.nn.LayerNorm(8).to(device)
optimizers = FusedSGD(ours.parameters(), lr=0.01), torch.optim.SGD(theirs.parameters(), lr=0.01)
for rows in [2] * 10 + [3]:
    x = torch.randn(rows, 8, device=device)
    for norm, optimizer in zip((ours, theirs), optimizers):
        optimizer.zero_grad()
        (norm(x) * x).sum().backward()
        optimizer.step()
torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
"""


@pytest.mark.parametrize(
    "path",
    [
        "torch._C._dynamo.guards.TensorGuards",
        "torch._C._dynamo.guards._empty_strided_cuda",
        "torch._C._autograd._get_current_graph_task_keep_graph",
        "os.environ._data",
    ],
)
def test_training_without(path):
    pytest.importorskip("triton")
    owner, _, name = path.rpartition(".")
    interprets = str(int(not torch.cuda.is_available()))
    done = run_python("-c", PROGRAM.format(owner=owner, name=name), APEX_BACKEND="triton", TRITON_INTERPRET=interprets)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_guard_tells_apart_all_metadata(is_gone, monkeypatch):
    if is_gone:
        monkeypatch.setattr(shortcuts, "_TensorGuards", None)
    x = torch.ones(2, 2)
    guard = shortcuts.metadata_guard([x])
    assert guard(torch.zeros(2, 2))
    others = [x.T, x[:1], x.half(), x.to("meta"), torch.nn.Parameter(x), torch._neg_view(x), x.to_sparse()]
    assert not any(map(guard, others))
    with torch.autocast("cpu"):
        assert not guard(x)


def test_addresses_without_the_comparison(monkeypatch):
    monkeypatch.setattr(shortcuts, "_compare_addresses", None)
    x = torch.ones(2)
    assert shortcuts.addresses_of([x], [0], [0]) == [x.data_ptr()]


@pytest.mark.parametrize("works", ["c_function", "wrapper", "public"])
def test_the_launcher_is_chosen_by_trying(works, recwarn):
    probe = pytest.importorskip("apex._kernels.launch.probe")
    launched = []

    def taking(name, count):
        def launch(*arguments, **options):
            if name != works or len(arguments) != count:
                raise TypeError
            launched.append(arguments[-1])

        return launch

    class Kernel(types.SimpleNamespace):
        def __getitem__(self, grid):
            return taking("public", 1)

    run = taking("wrapper", 10)
    vars(run).update(launch=taking("c_function", 14), launch_cooperative_grid=False, launch_pdl=False)
    vars(run).update(global_scratch_size=0, profile_scratch_size=0)
    entry_of = probe._quickest_entry(Kernel(run=run, function=1, packed_metadata=()), 0, 4096)
    assert (entry_of.__name__, launched, len(recwarn)) == (works, [4096], works == "public")


def test_this_tritons_launcher_is_known(gpu):
    from apex._kernels.launch import entries, probe

    probe.probe(torch.empty(0, device=gpu).device)
    assert probe.Compiled.entry_of in entries.QUICK
