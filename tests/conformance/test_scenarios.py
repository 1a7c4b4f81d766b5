import functools
import runpy
from pathlib import Path

import pytest
import torch

import harness

HERE = Path(__file__).parent


def scenarios():
    for file in sorted((HERE / "scenarios").glob("*.py")):
        harness.SCENARIOS.clear()
        runpy.run_path(str(file))
        for name, scenario in harness.SCENARIOS.items():
            yield pytest.param(file.stem, scenario, id=f"{file.stem}-{name}")


@functools.cache
def recording(area):
    return torch.load(HERE / "recorded" / f"{area}.pt", weights_only=True)


@pytest.mark.parametrize(("area", "scenario"), list(scenarios()))
def test_matches_nvidia_apex(area, scenario, device, monkeypatch):
    if scenario.gpu_only and device.type == "cpu":
        pytest.skip("needs a GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device.type == "cpu":  # `amp.init` casts on the GPU if there is one
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    recorded = recording(area)[scenario.name]
    result = scenario.function(harness.Case(scenario.name, device, recorded["kept"]), **scenario.arguments)
    assert list(harness.differences(harness.snapshot(result), recorded["result"], scenario.tolerance)) == []
