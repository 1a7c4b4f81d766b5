"""Recording a run, with this module in the place of a benchmark."""

import json
import sys

import pytest
import torch

from benchmarks import __main__ as runner
from benchmarks.harness import command_line
from benchmarks.harness.results import attempt, over_best_peer, record
from benchmarks.ops.check import hold_targets

CASES = {"first": 1, "second": 2}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the exit status."""
    monkeypatch.setattr(command_line, "RESULTS", tmp_path / "whole")
    monkeypatch.setattr(command_line, "PARTIAL_RESULTS", tmp_path / "partial")

    def run(main, *arguments, device="cpu"):
        monkeypatch.setattr(sys, "argv", ["script", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            record(main, device, ["pytest", "not-installed"], impls=["apex", "torch"], text=tmp_path / "usual.txt")
        return stop.value.code

    return run


def read(folder):
    return json.loads((folder / "test_results.json").read_text())


def backwards(results, impls, text):
    for name, time in reversed(results.chosen(CASES).items()):
        for impl in impls:
            results.add(name, {impl: {"ms": time}})


def test_a_run_records_its_command_machine_and_cases_in_order(run, tmp_path, capsys):
    assert run(backwards) == 0
    found = read(tmp_path / "whole")
    assert (found["command"], found["outcome"]) == (f"python -m {__name__}", "passed")
    assert list(found["cases"].items()) == [(k, {"apex": {"ms": v}, "torch": {"ms": v}}) for k, v in CASES.items()]
    assert (found["machine"]["torch"], found["machine"]["peers"]) == (torch.__version__, {"pytest": pytest.__version__})
    assert "second: torch (ms 2)" in capsys.readouterr().out


@pytest.mark.parametrize("option", [("--only", "sec"), ("--with", "apex"), ("--text", "/some/where/book.txt")])
def test_a_partial_run_never_replaces_a_whole_one(run, tmp_path, option):
    run(backwards)
    whole = read(tmp_path / "whole")
    assert run(backwards, *option) == 0
    assert read(tmp_path / "partial")["command"].endswith(f"{option[0]} {option[1].rpartition('/')[2]}")
    assert run(backwards, *option, "--out", tmp_path / "whole") == 2
    assert read(tmp_path / "whole") == whole


def test_a_run_that_stops_keeps_its_cases_and_none_of_an_earlier_run(run, tmp_path):
    def stops(results, **_):
        results.add("third", {"ms": 3})
        raise KeyboardInterrupt

    run(backwards, "--out", tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(stops, "--out", tmp_path)
    assert (read(tmp_path)["cases"], read(tmp_path)["outcome"]) == ({"third": {"ms": 3}}, "unfinished")
    assert str(tmp_path) not in json.dumps(read(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "device", "message"),
    [
        (["--only", "("], "cpu", "not a regular expression"),
        (["--only", "third"], "cpu", "No case matches"),
        (["--with", "apx"], "cpu", "choose from apex,torch"),
        ([], "cuda", "needs a GPU"),
    ],
)
def test_what_cannot_run_is_refused_and_writes_nothing(run, tmp_path, capsys, monkeypatch, arguments, device, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run(backwards, *arguments, device=device) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def fails():
    raise RuntimeError("at /a/path")


@pytest.mark.parametrize(
    ("ours", "theirs", "status", "outcome"),
    [
        (lambda: {"ms": 2}, lambda: {"ms": 2}, 0, "passed"),
        (lambda: {"ms": 3}, lambda: {"ms": 2}, 1, "missed a target"),
        (lambda: {"ms": 2}, fails, 1, "missed a target"),
        (fails, lambda: {"ms": 2}, 2, "failed"),
    ],
)
def test_the_outcome(run, tmp_path, ours, theirs, status, outcome):
    def main(results, **_):
        results.add("case", figures := {"apex": attempt(ours, is_peer=False), "torch": attempt(theirs, is_peer=True)})
        results.hold("case", "the share", over_best_peer(figures, "ms"), 1)

    assert (run(main), read(tmp_path / "whole")["outcome"]) == (status, outcome)
    assert "/a/path" not in json.dumps(read(tmp_path / "whole"))


def test_lamb_is_held_against_its_floor_and_pytorchs_adam(run, tmp_path):
    def main(results, **_):
        results.add("optimizer adam resnet50", {"floor": 9, "apex": {"gpu": 9, "loop": 10}, "torch": {"loop": 100}})
        results.add("optimizer lamb resnet50", {"floor": 10, "apex": {"gpu": 20, "loop": 90}})
        hold_targets(results)

    assert run(main) == 1
    assert [line.split(",")[0] for line in read(tmp_path / "whole")["missed"]] == [
        "optimizer lamb resnet50: device time over the floor is 2",
        "optimizer lamb resnet50: loop time over the fastest peer's is 0.9",
    ]


def test_the_runner_carries_on_and_tells_a_crash_from_a_miss(tmp_path, monkeypatch, capsys):
    miss = json.dumps({"outcome": "missed a target"})
    scripts = {"crashes": "1 / 0", "misses": f"open('misses.json', 'w').write({miss!r}); exit(1)", "passes": ""}
    for name, code in scripts.items():
        (tmp_path / f"{name}.py").write_text(code)
    (tmp_path / "crashes.json").write_text(miss)  # from an earlier run
    monkeypatch.setattr(runner, "MODULES", {name: name for name in scripts})
    monkeypatch.setattr(runner, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--out", str(tmp_path)])
    assert runner.main() == 1
    rows = [line.split(maxsplit=2)[::2] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert rows == [["crashes", "failed"], ["misses", "missed a target"], ["passes", "passed"]]
