"""The tensors that a CUDA graph may hold. They are updated in place, never replaced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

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

    def note_capture(self, groups: Sequence[Group]) -> None:
        self.is_captured = True
        for number, group in enumerate(groups):
            for name in _DTYPES_AND_SHAPES:
                if isinstance(value := group.get(name), Tensor) and not value.is_cpu:
                    self._held[number, name] = value

    def restore(self, groups: Sequence[Group]) -> None:
        for (number, name), held in self._held.items():
            if number < len(groups) and (value := groups[number].get(name, 0)) is not held:
                groups[number][name] = held.fill_(
                    value.reshape(()).to(held.device) if torch.is_tensor(value) else value
                )


class Refilling:
    """Loads values into the tensors that were there."""

    def __init__(self) -> None:
        self._counts: dict[int, Any] = {}  # parameters may share one

    def __call__(self, old: dict[str, Any], new: dict[str, Any], initial: Callable[[str], Any] | None = None) -> None:
        """Put the tensors of `old` into `new`. One that `new` lacks gets its `initial` value, if that is given."""
        for name, held in old.items():
            if name in new or (initial is not None and isinstance(held, Tensor)):
                new[name] = self._refilled(held, new[name] if name in new or initial is None else initial(name))

    def _refilled(self, held: Any, value: Any) -> Any:
        if isinstance(held, list) and isinstance(value, list) and len(held) == len(value):
            return list(map(self._refilled, held, value))
        if not isinstance(held, Tensor) or held is value:
            return value
        if isinstance(value, Tensor):
            fits = (value.shape, value.dtype, value.device) == (held.shape, held.dtype, held.device)
            return held.copy_(value) if fits else value
        is_number = isinstance(value, (int, float)) and held.numel() == 1
        return held.fill_(value) if is_number and self._counts.setdefault(id(held), value) == value else value
