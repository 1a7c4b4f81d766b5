"""What the kernels remember of a layer from call to call. They check all of it, so no result depends on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from apex._ops.float8.products import format_for
from apex._runtime.torch_private import constant_when_compiled
from apex._runtime.upload import is_capturing

NO_CAST = (None, None, None)
_LAYERS, _SLOTS = 16381, 8  # a prime, so that few layers share a row

_guesses: dict[torch.device, Tensor] = {}


class _Kept(NamedTuple):
    weights: tuple[Any, ...]
    cast: tuple[Tensor, Tensor, Tensor]
    was_accumulating: bool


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


def cast_to_refresh(weights: Sequence[Any], is_allowed: bool) -> Sequence[Tensor | None]:
    """The cast of these weights, its transpose and their scale, if they are kept. Forward must bring them up to date.

    They take two bytes a weight, so they are kept only from one micro-batch to the next, and into the following step.
    """
    first = weights[0]
    kept = _kept.pop(first, None) if _kept else None
    is_accumulating = first.is_leaf and first.grad is not None
    if not (is_accumulating or (kept and kept.was_accumulating)) or not is_allowed or is_capturing(first.device):
        return NO_CAST
    if not (kept and kept.weights == _described(weights)):
        kept = _Kept(_described(weights), _zeros(sum(w.shape[0] for w in weights if w is not None), first), False)
    _kept[first] = kept._replace(was_accumulating=is_accumulating)
    return kept.cast


def refreshed_cast(weights: Sequence[Any], is_allowed: bool) -> Sequence[Tensor | None]:
    """For backward. Each forward has either refreshed or dropped it."""
    kept = _kept.get(weights[0]) if _kept and is_allowed else None
    return kept.cast if kept and kept.weights == _described(weights) else NO_CAST


def _described(weights: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([(id(weight), weight.shape, weight.device) for weight in weights if weight is not None])


def _zeros(rows: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.inference_mode(False):
        plain = torch.zeros((rows, like.shape[1]), dtype=format_for(like.device, False).dtype, device=like.device)
        return plain, plain.new_zeros(plain.shape[::-1]), plain.new_zeros((), dtype=torch.float32)
