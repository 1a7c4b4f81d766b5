"""The shapes and dtypes of an operation's results, from running it on two examples that have no memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from apex._optimize.tracing.refusal import Refusal
from apex._optimize.tracing.signature import Meta, mapped
from apex._optimize.tracing.sizes import EXAMPLES, dim_from, value_of, values_of
from apex._runtime.torch_private.calls import fake_tensors

_MOST_REMEMBERED = 4096
_remembered: dict[Any, Any] = {}


class Ambience(NamedTuple):
    """What code may depend on besides its arguments and attributes."""

    default_dtype: torch.dtype
    device_type: str
    autocast: torch.dtype | None
    has_gradients: bool


def infer(function: Callable[..., Any], args: Any, kwargs: Any, ambience: Ambience) -> Meta | list[Meta]:
    described = mapped(
        lambda a: a.meta.get("tensor", a.meta.get("size")) if isinstance(a, fx.Node) else a, (args, kwargs)
    )
    key = function, repr(described), ambience
    if key not in _remembered:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        first, second = (_example(function, args, kwargs, values) for values in EXAMPLES)
        _remembered[key] = _meta(first, second) if isinstance(first, Tensor) else list(map(_meta, first, second))
    return _remembered[key]


def rehearsal_of(graph: fx.Graph, ambience: Ambience) -> Callable[[Callable[..., Any]], None]:
    """What raises unless a function takes the tensors that the graph takes now, and gives the shapes and dtypes."""
    *sequences, _ = graph.find_nodes(op="placeholder")
    given, results = [list(sequence.users) for sequence in sequences], graph.find_nodes(op="output")[0].args[0]

    def rehearse(function: Callable[..., Any]) -> None:
        with fake_tensors(), torch.autocast(ambience.device_type, ambience.autocast, ambience.autocast is not None):
            arguments, wanted = fx.map_arg((given, results), lambda node: _like(node, EXAMPLES[0]))
            found = function(*arguments, lambda *_: None)
            if _outlines(found) != _outlines(wanted):
                raise RuntimeError(f"it gives {_outlines(found)} in the place of {_outlines(wanted)}")

    return rehearse


def _outlines(results: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(results, found.append)
    return [(tuple(item.shape), item.dtype) if isinstance(item, Tensor) else item for item in found]


def _like(argument: Any, values: tuple[int, ...]) -> Any:
    if not isinstance(argument, fx.Node):
        return argument
    if "size" in argument.meta:
        return value_of(argument.meta["size"], values)
    shape, dtype, device = argument.meta["tensor"]
    return torch.empty(values_of(shape, values), dtype=dtype, device=device)


def _example(function: Callable[..., Any], args: Any, kwargs: Any, values: tuple[int, ...]) -> Any:
    try:
        with fake_tensors():
            args, kwargs = mapped(lambda argument: _like(argument, values), (args, kwargs))
            return function(*args, **kwargs)
    except Exception:
        raise Refusal("does not work at every batch size and length") from None


def _meta(first: Tensor, second: Tensor) -> Meta:
    return Meta(tuple(map(dim_from, first.shape, second.shape)), first.dtype, first.device)
