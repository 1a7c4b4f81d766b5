"""What a trace knows of its arguments: everything but the values of tensors, and the sizes that may vary."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apex._optimize.tracing.refusal import Refusal
from apex._optimize.tracing.sizes import EXAMPLES, Dim, Shape, Term

CONSTANTS = frozenset({type(None), bool, int, float, str, type(...), torch.dtype, torch.device, torch.memory_format})
TENSORS = frozenset({Tensor, nn.Parameter})


class Meta(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device


def structure_of(value: Any, tensors: list[Tensor]) -> Any:
    """A key for all of `value` but its tensors, which are added to the list."""
    kind = type(value)
    if kind in TENSORS:
        for index, other in enumerate(tensors):
            if other is value:
                return index
        if value.is_nested or value.layout is not torch.strided:
            raise Refusal("gets a sparse or nested tensor")
        tensors.append(value)
        return Tensor
    if kind in CONSTANTS:
        return kind, value
    if kind is tuple or kind is list:
        return kind, *[structure_of(item, tensors) for item in value]
    if kind is dict:
        return kind, *value, *[structure_of(item, tensors) for item in value.values()]
    raise Refusal(f"gets a {kind.__name__}")


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to all that is not a plain container."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(mapped(function, item) for item in value)
    if kind is torch.Size:
        return tuple(mapped(function, item) for item in value)
    if kind is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    if kind is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def templates(tensors: Sequence[Tensor]) -> Iterator[tuple[Meta, ...]]:
    """Guesses at which sizes may vary. A wrong one fails its trace, or serves fewer calls; it does no harm.

    First all but the features, which are the last dimension of a floating tensor. Then also those last dimensions
    that have the size of one that varies, as a mask's has. Then the same with only the sizes of the first tensor.
    """

    def template(sources: Sequence[Tensor], is_fixed: Callable[[int, Tensor], bool]) -> tuple[Meta, ...]:
        sizes = [size for t in sources for size in (t.shape[:-1] if t.is_floating_point() else t.shape) if size > 1]
        varying, found = list(dict.fromkeys(sizes))[: len(EXAMPLES[0])], []
        for index, tensor in enumerate(tensors):
            dims: list[Dim] = [Term(1, (varying.index(n),)) if n in varying else n for n in tensor.shape]
            if tensor.is_floating_point() and dims and is_fixed(index, tensor):
                dims[-1] = tensor.shape[-1]
            found.append(Meta(tuple(dims), tensor.dtype, tensor.device))
        return tuple(found)

    rules = (lambda index, t: True, lambda index, t: index == 0 or t.dim() < 4, lambda index, t: index == 0)
    yield from dict.fromkeys(template(sources, rule) for sources in (tensors, tensors[:1]) for rule in rules)


def bind(template: Sequence[Meta], tensors: Sequence[Tensor]) -> list[int] | None:
    """The value of each symbol, if the tensors fit. No symbol is 0 or 1, for which broadcasting differs."""
    values: dict[int, int] = {}
    for meta, tensor in zip(template, tensors):
        if (meta.dtype, meta.device, len(meta.shape)) != (tensor.dtype, tensor.device, tensor.dim()):
            return None
        for dim, size in zip(meta.shape, tensor.shape):
            expected = values.setdefault(dim.symbols[0], max(size, 2)) if isinstance(dim, Term) else dim
            if size != expected:
                return None
    return [values[symbol] for symbol in range(len(values))]
