import json
import os
import sys

import pytest
import torch

from apex.__main__ import main
from apex._doctor.checks import CHECKS
from apex._doctor.examples import beside_twin
from apex._doctor.leftovers import find_leftovers
from apex._ops.scaled_softmax import scaled_softmax
from apex._runtime.operation import Operation


def doctor(monkeypatch, capsys, *flags):
    monkeypatch.setattr("sys.argv", ["apex", "doctor", *flags])
    return main(), capsys.readouterr().out


def test_every_family_is_right_on_the_path_that_it_reports(device, monkeypatch, capsys):

    status, text = doctor(monkeypatch, capsys, "--json")
    report = json.loads(text)
    entry = next(entry for entry in report["devices"] if entry["device"] == str(device))
    assert (status, report["ok"], report["versions"]["torch"]) == (0, True, torch.__version__), report["problems"]
    assert entry["path"] == {"torch": "pytorch", "triton": "triton", "": "triton"}[os.environ["APEX_BACKEND"]]
    assert {"optimizers", "row norm", "cross entropy"} <= {f["family"] for f in entry["families"]}


def test_a_wrong_gradient_from_an_operations_kernel_is_seen(kernel_device, monkeypatch):
    right = scaled_softmax.backward
    monkeypatch.setattr(scaled_softmax, "backward", lambda *arguments: [right(*arguments)[0] * 1.01])
    errors = [(got.cpu() - want).norm() / want.norm() for got, want in beside_twin(scaled_softmax, kernel_device)]
    assert [bool(error > Operation.tolerance) for error in errors] == [False, True]


@pytest.mark.parametrize(
    "check",
    [
        lambda device: [(torch.ones(2), torch.ones(2)), (torch.ones(2), torch.full((2,), 1.01))],
        lambda device: [(torch.ones(2), torch.ones(2)), (torch.full((2,), torch.nan), torch.ones(2))],
        lambda device: 1 / 0,
    ],
)
def test_a_wrong_result_fails(check, monkeypatch, capsys):
    monkeypatch.setenv("APEX_BACKEND", "torch")
    monkeypatch.setitem(CHECKS, "optimizers", check)
    status, text = doctor(monkeypatch, capsys)
    assert status == 1
    assert "Problem: optimizers failed on cpu" in text
    json.loads(doctor(monkeypatch, capsys, "--json")[1], parse_constant=pytest.fail)


def test_leftovers_are_found_with_their_fix(tmp_path, monkeypatch, capsys):
    assert find_leftovers() == []
    names = ["amp_C.cpython-311-x86_64-linux-gnu.so", "apex-0.1-py3.11.egg", "apex.egg-link", "fused_adam_cuda.so"]
    for name in [*names, "unrelated_cuda.so"]:
        (tmp_path / name).touch()
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex" / "__init__.py").touch()
    (tmp_path / "apex-0.1.dist-info").mkdir()
    (tmp_path / "apex-0.1.dist-info" / "METADATA").write_text("Name: apex\nVersion: 0.1\nSummary: Extensions\n")
    monkeypatch.setattr("sys.path", [*sys.path, str(tmp_path)])
    monkeypatch.setenv("APEX_BACKEND", "torch")
    assert find_leftovers() == sorted(str(tmp_path / name) for name in [*names, "apex", "apex-0.1.dist-info"])
    status, text = doctor(monkeypatch, capsys)
    assert (status, "Remove them: rm -r" in text) == (0, True)


def test_files_that_an_earlier_installation_left_inside_our_package_are_found(tmp_path, monkeypatch):
    ours, stale = ["apex/__init__.py", "apex/_doctor/report.py"], ["apex/_doctor/old.py", "apex/old.so"]
    for name in [*ours, *stale, "apex/__pycache__/__init__.pyc", "apex-1.0.dist-info/RECORD"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "apex-1.0.dist-info" / "METADATA").write_text("Name: apex\nVersion: 1.0\nSummary: Reapex\n")
    (tmp_path / "apex-1.0.dist-info" / "RECORD").write_text("".join(f"{name},,\n" for name in ours))
    monkeypatch.setattr("sys.path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr("apex.__file__", str(tmp_path / ours[0]))
    assert find_leftovers() == [str(tmp_path / name) for name in stale]
