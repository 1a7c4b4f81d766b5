"""The one way in which a benchmark records its figures: `record(main)` gives `main` a `Results` to add cases to."""

import datetime
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import torch

from benchmarks.harness import command_line, machine
from benchmarks.harness.catalog import FAILED, MISSED, PASSED, UNFINISHED

Figures = dict[str, Any]
Value = TypeVar("Value")


class Results:
    """One run's file. It starts empty, so it never holds figures of two runs, and is written whole after each case."""

    def __init__(self, request: command_line.Request, device: str, peers: Iterable[str]) -> None:
        self.request, self.device, self.date = request, device, datetime.date.today().isoformat()
        self.machine: dict[str, Any] = {"peers": machine.versions(peers)}
        self.cases: dict[str, Figures] = {}
        self.missed: list[str] = []
        self.is_writer = os.environ.get("RANK", "0") == "0"

    def wants(self, name: str) -> bool:
        return bool(re.search(self.request.only, name))

    def chosen(self, cases: Mapping[str, Value]) -> dict[str, Value]:
        """Those that `--only` asks for. The file has them in this order, whichever is measured first."""
        chosen = {name: case for name, case in cases.items() if self.wants(name)}
        self.cases = {name: {} for name in (*self.cases, *chosen)} | self.cases
        return chosen

    def add(self, name: str, figures: Figures) -> None:
        """A case's figures may come in several parts."""
        self.cases.setdefault(name, {}).update(figures)
        if self.is_writer:
            print(f"{name}: {_summary(figures)}", flush=True)
        self.write(UNFINISHED)

    def hold(self, name: str, what: str, value: float | None, most: float) -> None:
        """A target. In a whole run, a value that could not be measured misses it."""
        if value is None:
            self.require(name, self.request.is_partial, f"{what} was not measured")
        else:
            self.require(name, value <= most, f"{what} is {value:.4g}, and the target {most:.4g}")

    def require(self, name: str, is_met: bool, complaint: str) -> None:
        if not is_met:
            self.missed.append(f"{name}: {complaint}")

    def outcome(self) -> str:
        return FAILED if FAILED in _leaves(self.cases) else MISSED if self.missed else PASSED

    def write(self, outcome: str) -> None:
        if not self.is_writer:
            return
        run = {
            "command": self.request.command,
            "date": self.date,
            "machine": machine.describe(self.device) | self.machine,
            "outcome": outcome,
            "missed": self.missed,
            "cases": {name: figures for name, figures in self.cases.items() if figures},
        }
        file, draft = self.request.file, self.request.file.with_suffix(".draft")
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(run, indent=1) + "\n")
        draft.replace(file)


def record(main: Callable[..., None], device: str = "cuda", peers: Iterable[str] = (), **defaults: Any) -> NoReturn:
    """Call `main(results, **options)`, where each of `defaults` is an option. Exit with 1 if it misses a target."""
    request = command_line.read(sys.modules[main.__module__], defaults)
    if device == "cuda" and not torch.cuda.is_available():
        _fail(f"{request.command} needs a GPU, and PyTorch finds none.")
    results = Results(request, device, peers)
    main(results, **request.options)
    if not any(results.cases.values()):
        _fail(f"No case matches --only {request.only!r}.")
    results.write(outcome := results.outcome())
    if results.is_writer:
        print(*(f"missed: {line}" for line in results.missed), f"{outcome}: {request.file}", sep="\n")
    sys.exit({PASSED: 0, MISSED: 1, FAILED: 2}[outcome])


def attempt(measure: Callable[..., Value], *arguments: Any, is_peer: bool) -> Value | str | None:
    """What `measure` returns, or a few words on why it did not. None for a peer that is not installed."""
    try:
        return measure(*arguments)
    except Exception as error:
        if not is_peer:
            traceback.print_exc()
            return FAILED
        print(f"A peer did not run: {type(error).__name__}: {str(error)[:300]}", file=sys.stderr, flush=True)
        if isinstance(error, ModuleNotFoundError):
            return None
        return "out of memory" if isinstance(error, torch.OutOfMemoryError) else "cannot run"


def figure(figures: Figures, impl: str, key: str) -> float | None:
    return figures[impl].get(key) if isinstance(figures.get(impl), dict) else None


def over_best_peer(figures: Figures, key: str) -> float | None:
    """Our figure over the least of the others."""
    found = {impl: value for impl in figures if (value := figure(figures, impl, key)) is not None}
    ours = found.pop("apex", None)
    return ours / min(found.values()) if ours is not None and found else None


def _fail(reason: str) -> NoReturn:
    print(reason, file=sys.stderr)
    sys.exit(2)


def _leaves(figures: Figures) -> Iterator[Any]:
    for value in figures.values():
        yield from _leaves(value) if isinstance(value, dict) else [value]


def _summary(value: Any) -> str:
    """Lists, such as curves, are left to the file."""
    if isinstance(value, dict):
        parts = {key: part for key, part in value.items() if not isinstance(part, list)}
        return ", ".join(
            f"{k} ({_summary(v)})" if isinstance(v, dict) else f"{k} {_summary(v)}" for k, v in parts.items()
        )
    return f"{value:.6g}" if isinstance(value, float) else str(value)
