"""One function of one module: for each kind of call, a program that was shown to equal it, or the reason for none."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apex._optimize.patterns.graph import Finding
from apex._optimize.program import Program, program_for
from apex._optimize.tracing.inference import Ambience
from apex._optimize.tracing.reach import Reach
from apex._optimize.tracing.refusal import Refusal
from apex._optimize.tracing.signature import structure_of
from apex._optimize.tracing.trace import Call, Trace, trace

MOST_TRACES = 32  # of one function. Beyond that, tracing would cost more than it could save
_MOST_SIGNATURES = 512
_META = operator.attrgetter("shape", "dtype", "device")


class Outcome(NamedTuple):
    findings: tuple[Finding, ...] = ()
    refusal: str = ""


class _Entry(NamedTuple):
    key: Any
    trace: Trace
    run: Callable[..., Any] | None
    outcome: Outcome


class Route:
    """The same state and arguments always get the same answer, as checkpointing needs: entries are only added."""

    def __init__(self, kinds: frozenset[str], admit: Callable[[nn.Module, Reach], None], is_method: bool) -> None:
        self._kinds, self._admit, self._is_method = kinds, admit, is_method
        self._entries: list[_Entry] = []
        self._fitting: dict[Any, list[_Entry]] = {}
        self.latest = Outcome()

    def choose(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
        """The program, the call's tensors and the module's; or None if `function` must run as it is."""
        tensors: list[Tensor] = []
        try:
            structure = structure_of((args, kwargs) if kwargs else args, tensors)
        except Refusal as refusal:
            self.latest = Outcome((), f"it {refusal}")
            return None
        if not tensors:
            return None
        device_type = tensors[0].device.type
        is_cast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        autocast = torch.get_autocast_dtype(device_type) if is_cast else None
        ambience = torch.get_default_dtype(), device_type, autocast, torch.is_grad_enabled()
        key = function, structure, ambience
        signature = key, *map(_META, tensors)
        if (entries := self._fitting.get(signature)) is None:
            if len(self._fitting) >= _MOST_SIGNATURES:
                self._fitting.clear()
            entries = self._fitting[signature] = [e for e in self._entries if e.key == key and e.trace.fits(tensors)]
        for entry in entries:
            if (state := entry.trace.assumptions.state(module)) is not None:
                break
        else:
            if (why := self._why_not_trace(device_type)) is not None:
                self.latest = Outcome((), why)
                return None
            entry = self._add(key, Call(module, function, self._is_method, args, kwargs, tensors, Ambience(*ambience)))
            state = entry.trace.assumptions.state(module)
        self.latest = entry.outcome
        if entry.run is None or state is None:
            return None
        return entry.run, tensors, [state[place] for place in entry.trace.used_places]

    def _why_not_trace(self, device_type: str) -> str | None:
        if device_type == "meta":
            return "it runs on the meta device"
        return "its attributes or arguments keep changing" if len(self._entries) >= MOST_TRACES else None

    def _add(self, key: Any, call: Call) -> _Entry:
        found = trace(call, self._admit)
        program = Program(None, ()) if found.graph is None else program_for(found.graph, self._kinds, call.ambience)
        entry = _Entry(key, found._replace(graph=None), program.run, Outcome(program.findings, found.refusal))
        self._entries.append(entry)
        self._fitting.clear()
        return entry
