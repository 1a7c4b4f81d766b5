"""Notices `model.zero_grad()`, which cannot reach the gradients that are kept apart from the model's."""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision.gradients import are_ordinary, assign, is_ordinary
from apex._ops import scaling
from apex._ops.multi_tensor import TensorLists
from apex._runtime.torch_private import version_of


class Witness:
    """Remembers the gradients of these parameters, and those that are kept `apart` from them."""

    def __init__(self, params: list[Tensor], apart: list[Any]) -> None:
        """A parameter that the last backward pass did not reach gets zeros, so that there is something to clear."""
        if NoneType in set(map(type, apart)):
            params = [p for p, grad in zip(params, apart) if grad is not None]
            apart = [grad for grad in apart if grad is not None]
        grads: list[Any] = [p.grad for p in params]
        if NoneType in set(map(type, grads)):
            grads = [
                torch.zeros_like(like, dtype=p.dtype) if g is None else g for p, g, like in zip(params, grads, apart)
            ]
            assign(params, grads)
        self._params, self._ids, self._versions = params, list(map(id, grads)), list(map(version_of, grads))
        self._apart = list(map(id, apart)), list(map(version_of, apart))

    def find_cleared(self) -> tuple[list[Tensor], list[Tensor], Any] | None:
        """Those whose gradients were dropped; those whose gradients were written; and 0 if these are now all zeros."""
        grads: list[Any] = [p.grad for p in self._params]
        if list(map(id, grads)) == self._ids and list(map(version_of, grads)) == self._versions:
            return None
        dropped, written = [], []
        for p, grad, *seen in zip(self._params, grads, self._ids, self._versions):
            if grad is None:
                dropped.append(p)
            elif [id(grad), version_of(grad)] != seen:
                written.append(p)
        return dropped, written, _largest([p.grad for p in written]) if written else None

    def untouched(self, apart_from: Callable[[Tensor], Any], in_value_too: bool) -> set[Tensor]:
        """The parameters whose gradients apart are still the same tensors."""
        found = zip(self._params, map(apart_from, self._params), *self._apart)
        return {p for p, g, key, version in found if id(g) == key and not (in_value_too and version_of(g) != version)}


def zeroed_unless(grads: Sequence[Tensor], skip: Tensor) -> list[Tensor]:
    scaling.rescale(list(filter(is_ordinary, grads)), 0.0, drop_nonfinite=1.0, skip=skip)
    is_kept = are_ordinary(grads) or skip.item()
    return [grad if is_kept or is_ordinary(grad) else torch.zeros_like(grad) for grad in grads]


def _largest(grads: list[Any]) -> Tensor:
    values = [(grad.coalesce().values() if grad.is_sparse else grad).detach() for grad in grads]
    return TensorLists([values]).apply(scaling.PEAK, 1.0, total=True).total
