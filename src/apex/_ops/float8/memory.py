"""What the kernels remember of a layer from call to call. They check all of it, so no result depends on it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from apex._ops.float8.products import format_for
from apex._runtime.torch_private import constant_when_compiled, version_of
from apex._runtime.upload import is_capturing

NO_CAST = (None, None, None)
_LAYERS, _SLOTS = 16381, 8  # a prime, so that few layers share a row

_guesses: dict[torch.device, Tensor] = {}


@dataclasses.dataclass
class _Kept:
    version: int  # of the weight, at the latest backward
    plain_passes: int = 2  # backward passes since one added to the gradient of an unchanged weight
    layout: tuple[Any, ...] = ()
    cast: Sequence[Any] = NO_CAST
    user: Tensor | None = None  # a result of the forward that refreshed it


_kept = WeakIdKeyDictionary()


@constant_when_compiled
def prepare(device: torch.device) -> bool:
    """Compiled code must do this beforehand, since its CUDA graphs allow no lasting allocation."""
    if device not in _guesses:
        with torch.inference_mode(False):
            _guesses[device] = torch.zeros((_LAYERS, _SLOTS), dtype=torch.int32, device=device)
    return True


def guesses_for(weight: Tensor) -> Tensor:
    """The exponents that the tensors of this weight's layer last had."""
    prepare(weight.device)
    return _guesses[weight.device][weight.data_ptr() // 256 % _LAYERS]


def cast_to_refresh(weights: Sequence[Any], will_differentiate: bool) -> Sequence[Tensor | None]:
    """For eager forward: a cast of these weights, its transpose and their scale, which it must bring up to date.

    They take two bytes a weight, so they are kept only while this step or the last has had several micro-batches.
    """
    first = weights[0]
    if (kept := _kept.get(first)) is None:
        return NO_CAST
    kept.user = None
    if kept.plain_passes > 1 or (not will_differentiate and first.grad is None):
        kept.layout, kept.cast = (), NO_CAST
    elif will_differentiate and not is_capturing(first.device):
        layout = sum(weight.shape[0] for weight in weights if weight is not None), first.shape[1], first.device
        if kept.layout != layout:
            kept.layout, kept.cast = layout, _zeros(*layout)
        return kept.cast
    return NO_CAST


def note_refreshed(weight: Tensor, cast: Sequence[Any], user: Tensor | None) -> None:
    if cast is not NO_CAST:
        _kept[weight].user = user


def cast_for_backward(weight: Tensor, user: Tensor | None) -> Sequence[Tensor | None]:
    """The kept one, if no forward has come after the one that gave `user`."""
    if not (weight.is_leaf and weight.requires_grad):
        return NO_CAST
    version = version_of(weight)
    if (kept := _kept.get(weight)) is None:
        kept = _kept[weight] = _Kept(version)
    else:
        is_accumulating = weight.grad is not None and version == kept.version
        kept.version, kept.plain_passes = version, 0 if is_accumulating else kept.plain_passes + 1
    return kept.cast if user is not None and user is kept.user else NO_CAST


def _zeros(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    plain = torch.zeros((rows, columns), dtype=format_for(device, False).dtype, device=device)
    return plain, plain.new_zeros((columns, rows)), plain.new_zeros((), dtype=torch.float32)
