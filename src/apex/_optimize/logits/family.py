"""The values of a head's output and of all that was derived from it. They become real together."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._optimize.logits.formula import Formula
from apex._optimize.logits.witness import begin_check
from apex._runtime.precision import autocast_off
from apex._runtime.torch_private.subclasses import inference_mode_of

Report = Callable[[bool, str], None]


class Readers:
    """Who wants the gradient of the logits themselves."""

    def __init__(self) -> None:
        self.have_asked = False
        self.tensors: list[weakref.ref[Tensor]] = []

    def __bool__(self) -> bool:
        return self.have_asked or any((tensor := ref()) is not None and tensor.retains_grad for ref in self.tensors)


class Family:
    """Once one member is real it can be written to, so the others cannot wait to be derived from it."""

    def __init__(self, report: Report | None) -> None:
        self.members: list[weakref.ref[Value]] = []
        self.readers, self.is_fused, self._report = Readers(), False, report

    def note_fusion(self) -> None:
        self.is_fused = True
        if self._report:
            self._report(True, "")

    def make_whole(self, why: str) -> None:
        # Parents come first, and one that only its children hold is freed as soon as they are computed.
        waiting = [ref for ref in self.members if getattr(ref(), "formula", None) is not None]
        if not waiting:
            return
        begin_check(list({witness: None for ref in waiting for witness in _witnesses(ref())}))()
        for ref in waiting:
            if (value := ref()) is not None:
                value.compute()
        if self._report and not self.is_fused:
            self._report(False, why)


class Value:
    """What one lazy tensor stands for: `formula`, which is also `derive(parent)`; or, once computed, `whole`."""

    def __init__(
        self, family: Family, formula: Formula, layout: Tensor, parent: "Value | None" = None, derive: Any = None
    ) -> None:
        self.family, self.layout, self.device = family, layout, formula.input.device
        self.formula: Formula | None = formula
        self.whole: Any = None
        self._parent, self._derive = parent, derive
        family.members.append(weakref.ref(self))

    def compute(self) -> None:
        formula, layout = self.formula, self.layout
        assert formula is not None
        with inference_mode_of(layout), torch.no_grad(), autocast_off(formula.input):
            whole = formula.evaluate(layout.dtype) if self._parent is None else self._derive(self._parent.whole)
            if any(a != b and size > 1 for a, b, size in zip(whole.stride(), layout.stride(), layout.shape)):
                whole = whole.new_empty_strided(layout.shape, layout.stride()).copy_(whole)
            self.whole = whole.detach()
        self.formula = self._parent = self._derive = None


def _witnesses(value: Value | None) -> tuple[Any, ...]:
    return () if value is None or value.formula is None else value.formula.witnesses
