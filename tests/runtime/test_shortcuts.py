"""A private name that has gone costs speed and one warning."""

import threading
import types
from types import SimpleNamespace

import pytest
import torch

from apex._ops.attention import packed_flash
from apex._runtime.torch_private import (
    bare_apply,
    constant_when_compiled,
    has_step_post_hooks,
    is_step_observed,
    operators,
    parameters_of,
    shortcuts,
)
from apex._runtime.torch_private.lookup import note_gone
from apex._runtime.torch_private.modules import weight_of
from apex.optimizers import FusedSGD
from support import run_python


def test_training_without_any_of_them():
    pytest.importorskip("triton")
    interprets = str(int(not torch.cuda.is_available()))
    done = run_python("-m", "support.without_shortcuts", APEX_BACKEND="triton", TRITON_INTERPRET=interprets)
    assert done.returncode == 0, done.stderr[-3000:]


def test_this_pytorch_has_them_all():
    """Otherwise every user of it gets a warning."""
    program = "import apex.optimizers, apex.RNN, apex._runtime.torch_private.shortcuts"
    done = run_python("-c", program)
    assert done.returncode == 0 and "has gone" not in done.stderr, done.stderr


class Without:
    """Stands for an object that lacks one attribute."""

    def __init__(self, whole, name):
        self.whole, self.name = whole, name

    def __getattr__(self, name):
        return getattr(object() if name == self.name else self.whole, name)


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("_parameters", lambda layer: weight_of(layer, "bias") is layer.bias),
        ("_parameters", lambda layer: list(map(id, parameters_of(layer))) == [id(layer.weight), id(layer.bias)]),
        ("_modules", lambda layer: list(map(id, parameters_of(layer))) == [id(layer.weight), id(layer.bias)]),
        ("_optimizer_step_pre_hooks", is_step_observed),
        ("_optimizer_step_post_hooks", is_step_observed),
        ("_optimizer_step_post_hooks", has_step_post_hooks),
    ],
)
def test_an_object_without(name, holds, recwarn):
    note_gone.cache_clear()
    whole = torch.nn.Linear(1, 1)
    whole = FusedSGD(whole.parameters(), lr=0.1) if "optimizer" in name else whole
    assert holds(Without(whole, name)) and holds(Without(whole, name))
    assert sum(f"{name} has gone" in str(warning.message) for warning in recwarn) == 1


def test_a_function_without_a_bare_apply(monkeypatch, recwarn):
    class Function:  # whose base has no `apply`
        apply = abs

    note_gone.cache_clear()
    monkeypatch.setattr(torch.autograd, "Function", Function)
    assert [bare_apply(Function), bare_apply(Function), len(recwarn)] == [abs, abs, 1]


@pytest.mark.parametrize(
    ("gone", "engine"), [((), "flash"), (("FLASH",), "efficient"), (("FLASH", "EFFICIENT"), "padded")]
)
def test_packed_attention_takes_an_engine_that_is_there(gpu, gone, engine, monkeypatch):
    for kind in ("flash", "efficient"):
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{kind}_attention", lambda _: True)
    for kind in gone:
        monkeypatch.setattr(operators, f"HAS_PACKED_{kind}", False)
    assert packed_flash._engine(torch.ones(2, 3, 1, 8, device=gpu), 0.0) == engine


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


def test_a_triton_without_its_builder_leaves_the_verdict_to_the_probe(monkeypatch):
    probe = pytest.importorskip("apex._kernels.launch.probe")
    monkeypatch.setenv("CC", "/no/such/compiler")
    monkeypatch.setattr(
        "triton.runtime.build._find_compiler", lambda _: "/no/such/compiler", raising=False
    )  # it caches
    with pytest.raises(OSError, match="/no/such/compiler"):
        probe._build_an_empty_module()
    monkeypatch.delattr("triton.runtime.build._build")
    probe._build_an_empty_module()


@pytest.mark.parametrize("can_build", [True, False])
def test_a_launcher_is_built_while_its_kernel_compiles(can_build, monkeypatch):
    building, begun = pytest.importorskip("apex._kernels.launch.building"), threading.Event()

    def launcher(source, _):
        begun.set()
        assert can_build

    monkeypatch.setattr(building, "BUILDS_C_FOR_EACH_KERNEL", True)
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=SimpleNamespace(launcher_cls=launcher)))
    kernel = SimpleNamespace(__name__="kernel", _do_compile=lambda *_: begun.wait(30))
    building.build_side_by_side(kernel)
    assert kernel._do_compile("key", {"x": "i32"}, 0, {})
    building.build_side_by_side(changed := SimpleNamespace())
    assert vars(changed) == {}


def test_a_constant_is_marked_as_the_public_decorator_marks_it():
    ours, theirs = constant_when_compiled(lambda: 0), torch.compiler.assume_constant_result(lambda: 0)
    assert vars(ours) == vars(theirs) != {}
