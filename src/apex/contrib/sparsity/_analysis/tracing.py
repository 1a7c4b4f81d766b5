"""Traces a model with torch.fx, once for each way in which it may be called, and leaves it as it was."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, resolve_name

from apex._runtime.nested import map_nested
from apex.contrib.sparsity._analysis.modules import has_hooks, rule_for

_MOST_CALLS = 64
_INPUT = object()  # stands for an argument of which nothing is known
_METADATA = ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "size", "dim", "numel")


class Untraceable(Exception):
    """There is no graph that shows all that the model does. The message gives the cause."""


class Trace(NamedTuple):
    """The graph of one way to call the model."""

    root: nn.Module  # holds the model as `model`, and the graph's constants
    graph: fx.Graph
    ranks: dict[str, int]  # of the inputs, where an example gave them
    read: list[Tensor]  # computed with while tracing, so that the graph does not show their use


def traces(model: nn.Module, input_ranks: Sequence[int | None]) -> list[Trace]:
    """The graph shows one branch of each `if`, so both modes are traced, with and without each optional argument."""
    try:
        calls, ranks = _ways_to_call(model), _ranks(model, input_ranks)
        present = tuple(module.training for module in model.modules())
        modes = dict.fromkeys([present, (True,) * len(present), (False,) * len(present)])
        return [_trace(model, mode, call, ranks) for mode in modes for call in calls]
    except Untraceable:
        raise
    except Exception as error:  # whatever the model's own code raises when it is given proxies
        raise Untraceable(f"{type(error).__name__}: {error}".partition("\n")[0][:300]) from error


def _ways_to_call(model: nn.Module) -> list[dict[inspect.Parameter, Any]]:
    parameters = [p for p in inspect.signature(model.forward).parameters.values() if p.kind is not p.VAR_KEYWORD]
    choices = [
        [_INPUT] if p.default is p.empty else [False, True] if isinstance(p.default, bool) else [p.default, _INPUT]
        for p in parameters
    ]
    if rule_for(model) is not None:  # the rule covers every call
        choices = [values[-1:] for values in choices]
    if math.prod(map(len, choices)) > _MOST_CALLS:
        raise Untraceable(f"its forward has over {_MOST_CALLS} combinations of optional arguments")
    return [dict(zip(_unique(parameters), values)) for values in itertools.product(*choices)]


def _unique(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    """Hashable, whatever their defaults and annotations are."""
    return [inspect.Parameter(p.name, p.kind) for p in parameters]


def _ranks(model: nn.Module, input_ranks: Sequence[int | None]) -> dict[str, int]:
    names = inspect.signature(model.forward).parameters
    return {name: rank for name, rank in zip(names, input_ranks) if rank is not None}


def _trace(
    model: nn.Module, mode: tuple[bool, ...], call: dict[inspect.Parameter, Any], ranks: dict[str, int]
) -> Trace:
    tracer, reads = _Tracer(), _Reads()

    class Root(nn.Module):
        """Takes the constants that tracing would otherwise set on the model, and lets the model itself be a leaf."""

        def forward(self) -> Any:
            values = {
                p: tracer.create_proxy("placeholder", p.name, (), {}) if v is _INPUT else v for p, v in call.items()
            }
            args = [value for p, value in values.items() if p.kind is not p.KEYWORD_ONLY]
            return model(*args, **{p.name: value for p, value in values.items() if p.kind is p.KEYWORD_ONLY})

    root = Root()
    root.model = model
    with _undoing_changes(model, mode), torch.random.fork_rng(_gpus_of(model)), torch.no_grad(), reads:
        graph = tracer.trace(root)
    return Trace(root, graph, ranks, reads.tensors)


def _gpus_of(model: nn.Module) -> list[torch.device]:
    return list({p.device for p in model.parameters() if p.is_cuda})


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if rule_for(m) is not None or has_hooks(m) or isinstance(m, torch.jit.ScriptModule):
            return True
        return type(m).__module__.startswith("apex.") or super().is_leaf_module(m, module_qualified_name)


class _Reads(TorchFunctionMode):
    """Notes the real tensors whose values are used without a proxy, as those from `self.parameters()` can be."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (resolve_name(func) or "").removesuffix(".__get__").rpartition(".")[2]
        if name not in _METADATA:
            map_nested(lambda v: self.tensors.append(v) if isinstance(v, Tensor) else None, [args, kwargs])
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _undoing_changes(model: nn.Module, mode: tuple[bool, ...]) -> Iterator[None]:
    """Sets each module's `training`. A forward that keeps a tensor could use it in a way that no graph shows."""
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [value for own in containers for value in own.values() if isinstance(value, (dict, list))]
    saved: list[Any] = [dict(found) if isinstance(found, dict) else list(found) for found in containers]
    try:
        for module, is_training in zip(model.modules(), mode):
            module.training = is_training
        yield
        if any(isinstance(value, fx.Proxy) for value in _contents(containers)):
            raise Untraceable("its forward stores a traced value in a module")
    finally:
        for container, before in zip(containers, saved):
            if _identities(container) != _identities(before):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(before)


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _contents(value: Any, depth: int = 4) -> Iterator[Any]:
    if not isinstance(value, (dict, list, tuple)):
        yield value
    elif depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _contents(item, depth - 1)
