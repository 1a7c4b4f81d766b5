"""Being installed changes nothing by itself, and can be switched off."""

import contextlib
import runpy

import pytest

from support import ROOT, run_python
from support.modules import PUBLIC_MODULES, TOP_LEVEL_MODULES

IMPORT_EVERYTHING = """
import sys, torch, torch.distributed
from support.modules import import_public_modules

OWNERS = [torch, torch.Tensor, torch.autograd, torch.autograd.Function, torch.autograd.function.BackwardCFunction,
          torch.nn, torch.nn.Module, torch.nn.functional, torch.optim.Optimizer, torch.distributed, torch.cuda]
before = [dict(vars(owner)) for owner in OWNERS]
seed = torch.get_rng_state()

import apex
assert apex.amp.initialize and apex.optimizers.FusedAdam and apex.contrib.optimizers.FP16_Optimizer
assert apex.normalization.FusedLayerNorm and apex.parallel.LARC.LARC
assert vars(apex.amp).keys() >= {"initialize", "scale_loss", "master_params", "state_dict", "load_state_dict"}
assert "apex.pyprof" not in sys.modules and apex.pyprof is sys.modules["apex.pyprof"] and not hasattr(apex, "other")
import_public_modules()

assert "triton" not in sys.modules and "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
assert [name for owner, old in zip(OWNERS, before) for name in old if vars(owner)[name] is not old[name]] == []
assert torch.equal(seed, torch.get_rng_state())
"""


def test_importing_every_module_is_silent_patches_nothing_and_loads_neither_triton_nor_cuda():
    done = run_python("-W", "error", "-c", IMPORT_EVERYTHING)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("variables", "prelude"),
    [({"APEX_DISABLE": "1"}, ""), ({}, "sys.modules['apex'] = None")],
    ids=["switch", "hidden"],
)
def test_switched_off_every_module_is_missing(variables, prelude):
    script = f"""
import importlib, sys
{prelude}
for name in {sorted({*PUBLIC_MODULES, *TOP_LEVEL_MODULES})!r} * 2:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        assert error.name.partition(".")[0] == "apex", error
    else:
        sys.exit(f"{{name}} must import apex, or it cannot be switched off")
"""
    done = run_python("-c", script, **variables)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(("value", "is_off"), [("1", True), ("True", True), ("0", False), ("", False), ("no", False)])
def test_the_values_of_the_switch(value, is_off, monkeypatch):
    monkeypatch.setenv("APEX_DISABLE", value)
    with pytest.raises(ModuleNotFoundError, match="APEX_DISABLE is") if is_off else contextlib.nullcontext():
        runpy.run_path(str(ROOT / "src" / "apex" / "_runtime" / "switch.py"))
