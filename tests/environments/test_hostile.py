"""Machines that lack something. Each trains as any other. On a GPU one warning gives the fix, as the doctor does."""

import json
import os
import runpy
import shutil
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from apex._runtime import gate
from support import ROOT, assert_close, run_python

WORKLOAD = Path(__file__).with_name("workload.py")
HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def usual_losses(monkeypatch):
    monkeypatch.setattr("sys.argv", sys.argv[:1])
    monkeypatch.setenv("APEX_BACKEND", "torch")
    return torch.tensor(list(runpy.run_path(str(WORKLOAD))["train"]()))


def work(usual_losses, *hardships, **variables):
    done = run_python(WORKLOAD, *hardships, **variables)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert_close(torch.tensor(found["losses"]), usual_losses, len(usual_losses), torch.float16)
    return found


def without_compilers(folder):
    """A PATH with every other program."""
    folder.mkdir()
    programs = {file.name: file for entry in reversed(os.get_exec_path()) for file in Path(entry).glob("*")}
    for name in programs.keys() - {"cc", "gcc", "clang"}:
        (folder / name).symlink_to(programs[name])
    return str(folder)


@pytest.fixture(params=["no Triton", "no C compiler", "no Python.h", "an unwritable cache"])
def hardship(request, tmp_path, monkeypatch):
    """The workload's arguments and variables, and the words of the fix."""
    monkeypatch.delenv("CC", raising=False)
    cache = {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    if request.param == "no C compiler":
        return [], cache | {"PATH": without_compilers(tmp_path / "bin")}, "Install gcc"
    if request.param == "an unwritable cache":
        (tmp_path / "file").touch()  # permissions would not stop root
        return [], {"TRITON_CACHE_DIR": str(tmp_path / "file" / "cache")}, "TRITON_CACHE_DIR"
    return [request.param], cache, "Install the Triton release" if request.param == "no Triton" else "python3-dev"


def test_where_triton_cannot_build(hardship, usual_losses):
    arguments, variables, fix = hardship
    found = work(usual_losses, *arguments, **variables)
    assert (found["kernels"], found["doctor"]["ok"]) == (False, True), found["doctor"]["problems"]
    assert [fix in text for text in found["warnings"]] == [True] * HAS_GPU, found["warnings"]
    if HAS_GPU:
        cause_and_fix = found["warnings"][0].partition("cannot run: ")[2].partition(" APEX_BACKEND")[0]
        assert [cause_and_fix in problem for problem in found["doctor"]["problems"]] == [True]


def test_without_torch_distributed(usual_losses):
    found = work(usual_losses, "no torch.distributed")
    assert (found["distributed"], found["warnings"], found["kernels"]) == (False, [], HAS_GPU)
    assert HAS_GPU or found["doctor"]["ok"], found["doctor"]["problems"]


def test_processes_train_from_one_empty_cache(gpu, usual_losses, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: work(usual_losses, TRITON_CACHE_DIR=str(tmp_path)), range(3)))
    assert [(found["kernels"], found["warnings"], found["losses"]) for found in runs] == [
        (True, [], runs[0]["losses"])
    ] * 3


def test_processes_compile_into_one_empty_cache(tmp_path):
    pytest.importorskip("triton")

    def compile_offline(_):
        compiler = ROOT / "tests" / "offline" / "compiler.py"
        return run_python(compiler, "sm_90", "probe", "rope", APEX_BACKEND="triton", TRITON_CACHE_DIR=str(tmp_path))

    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(compile_offline, range(2)))
    assert [(done.returncode, done.stderr, done.stdout) for done in runs] == [(0, "", runs[0].stdout)] * 2
    assert list(tmp_path.glob("*/*.cubin"))


@pytest.fixture
def cached_probe(monkeypatch, tmp_path):
    """A GPU whose probe passes whatever the machine lacks, as it does when it comes from the cache."""
    probe = pytest.importorskip("apex._kernels.launch.probe")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(probe, "probe", lambda device: None)
    monkeypatch.setattr(probe.building, "BUILDS_C_FOR_EACH_KERNEL", True)
    monkeypatch.setattr(gate, "_working", set())
    monkeypatch.setattr(gate, "_unwarned", threading.Lock())
    gate.kernel_problem.cache_clear()
    yield torch.device("cuda", 0)
    gate.kernel_problem.cache_clear()


def test_a_warm_cache_does_not_hide_what_the_next_kernel_would_lack(cached_probe, hardship, monkeypatch):
    arguments, variables, fix = hardship
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if arguments == ["no Triton"]:
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "apex._kernels.launch.probe")
    if arguments == ["no Python.h"]:
        monkeypatch.setattr("sysconfig.get_paths", lambda *args, **kwargs: {"include": "/nowhere"})
    with pytest.warns(RuntimeWarning, match=fix) as caught:
        assert [gate.kernels_run_on(torch.device("cuda", index)) for index in (0, 0, 1)] == [False] * 3
    assert len(caught) == 1


def test_forced_kernels_need_no_compiler_if_they_are_cached(cached_probe, monkeypatch):
    monkeypatch.setenv("CC", "/no/cc")
    monkeypatch.setenv("APEX_BACKEND", "triton")
    assert gate.kernels_run_on(cached_probe)


def test_the_compiler_is_not_blamed_if_it_can_build(cached_probe):
    if not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        pytest.skip("needs gcc and Python.h")
    assert gate.kernel_problem(cached_probe) is None
