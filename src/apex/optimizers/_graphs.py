"""The tensors that a CUDA graph may hold. They are updated in place, never replaced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._runtime.torch_private import version_of
from apex.optimizers._options import Group

_DTYPES_AND_SHAPES = {"lr": (torch.float32, ()), "step": (torch.int32, (1,))}


def on_device(entries: dict[Any, Any], name: str, device: torch.device) -> None:
    """Make a rate or a count a tensor there. It is a new one, since the caller may have put the last one aside."""
    value = entries.get(name, 0)
    if not isinstance(value, Tensor) or value.device != device:
        dtype, shape = _DTYPES_AND_SHAPES[name]
        entries[name] = torch.full(shape, float(value), dtype=dtype, device=device)


class HeldByGraph:
    """The rates and counts that a captured step reads. A value assigned afterwards goes into the same tensor."""

    def __init__(self) -> None:
        self.is_captured = False
        self._held: dict[tuple[int, str], Tensor] = {}
        self._overwritten: dict[tuple[int, str], tuple[Any, Any, Any]] = {}

    def note_capture(self, groups: Sequence[Group]) -> None:
        self.is_captured = True
        for number, group in enumerate(groups):
            for name in _DTYPES_AND_SHAPES:
                if isinstance(value := group.get(name), Tensor) and not value.is_cpu:
                    self._held[number, name] = value

    def restore(self, groups: Sequence[Group]) -> None:
        """The group gets another view of the graph's tensor each time, so one that was put aside is known again."""
        for (number, name), held in self._held.items():
            if number < len(groups) and (value := groups[number].get(name, 0)) is not held:
                aside, earlier, version = self._overwritten.get((number, name), (None, None, None))
                value, before = earlier if value is aside and version_of(held) == version else value, held.clone()
                held.fill_(value.reshape(()).to(held.device, copy=True) if torch.is_tensor(value) else value)
                self._overwritten[number, name] = held, before, version_of(held)
                groups[number][name] = self._held[number, name] = held.detach()


@torch.no_grad()
def refill(
    old_groups: Sequence[Group],
    groups: Sequence[Group],
    old_states: Any,
    states: dict[Tensor, dict[str, Any]],
    initial: Callable[[Tensor, str], Tensor] | None = None,
) -> None:
    """Put the old tensors back, with the values just loaded. Any that was not loaded is dropped, or gets `initial`."""
    counts: dict[int, Any] = {}  # parameters may share one
    for old, group in zip(old_groups, groups):
        for name in old.keys() & group.keys() & {"lr", "step", "exp_avg_sq"}:
            group[name] = _refilled(old[name], group[name], counts)
        for p in group["params"]:
            for name, held in old_states.get(p, {}).items():
                if initial is not None and isinstance(held, Tensor) and name not in states.setdefault(p, {}):
                    states[p][name] = 0 if name == "step" else initial(p, name)
                if name in states.get(p, ()):
                    states[p][name] = _refilled(held, states[p][name], counts)


def _refilled(held: Any, value: Any, counts: dict[int, Any]) -> Any:
    if isinstance(held, list) and isinstance(value, list) and len(held) == len(value):
        return [_refilled(*pair, counts) for pair in zip(held, value)]
    if not isinstance(held, Tensor) or held is value:
        return value
    if isinstance(value, Tensor):
        fits = (value.shape, value.dtype, value.device) == (held.shape, held.dtype, held.device)
        return held.copy_(value) if fits else value
    is_number = isinstance(value, (int, float)) and held.numel() == 1
    return held.fill_(value) if is_number and counts.setdefault(id(held), value) == value else value
