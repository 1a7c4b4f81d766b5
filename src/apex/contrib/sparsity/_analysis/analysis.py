"""Runs a model's graphs on flows."""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from apex._runtime.gate import PLAIN_TYPES
from apex.contrib.sparsity._analysis.flows import Flow, Unprovable, axes_in, unknown
from apex.contrib.sparsity._analysis.functions import FUNCTIONS, METHODS, Rule
from apex.contrib.sparsity._analysis.ledger import Axis, Ledger, Run
from apex.contrib.sparsity._analysis.modules import Layer, rule_for
from apex.contrib.sparsity._analysis.tracing import Trace, traces


class Analysis(NamedTuple):
    """The runs of channels that are free to move."""

    runs: list[Run]
    nodes: list[dict[str, Any]]  # of the first graph, for people to read


def analyse(model: nn.Module, input_ranks: Sequence[int | None] = ()) -> Analysis:
    """Raises `Untraceable` if there is no graph."""
    walk = _Walk(model)
    nodes = [walk.follow(trace) for trace in traces(model, input_ranks)]
    walk.pin_for_unreached(model)
    return Analysis(walk.ledger.free_runs(), nodes[0])


class _Walk:
    def __init__(self, model: nn.Module) -> None:
        self.ledger = Ledger()
        registered = [t for t in (*model.parameters(), *model.buffers()) if _is_dense(t)]
        loose = [v for module in model.modules() for v in vars(module).values() if _is_dense(v)]
        self._movable = set(registered) - _overlapping({*registered, *loose})
        self._reached: set[Tensor] = set()
        self._unknown_calls = 0

    def follow(self, trace: Trace) -> list[dict[str, Any]]:
        self._pin(map(self.describe, trace.read))
        values: dict[fx.Node, Any] = {}
        nodes = []
        for node in trace.graph.nodes:
            before = self._unknown_calls
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = self._result(trace, node, args, kwargs)
            about = {"name": node.name, "op": node.op, "target": getattr(node.target, "__name__", node.target)}
            nodes.append(
                {**about, "inputs": list(map(str, node.all_input_nodes)), "blocks": self._unknown_calls > before}
            )
        return nodes

    def pin_for_unreached(self, model: nn.Module) -> None:
        """A layer that no graph reached serves another method or setting, and may meet any channels of its width."""
        widths = {size for p in model.parameters() if p not in self._reached for size in p.shape[:2]}
        for tensor in self._reached & self._movable:
            self.ledger.pin(*(axis for axis in self.ledger.axes_of(tensor) if axis.size in widths))

    def describe(self, tensor: Tensor) -> Flow:
        self._reached.add(tensor)
        if tensor in self._movable:
            return Flow(self.ledger.axes_of(tensor))
        return Flow([Axis(size) for size in tensor.shape]) if _is_dense(tensor) else unknown()

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The result of a module or a function."""
        if not isinstance(callee, nn.Module):
            return self._apply(FUNCTIONS.get(callee), self.ledger, args, kwargs)
        return self._apply(rule_for(callee), Layer(callee, self.ledger, self.describe, self.call), args, kwargs)

    def _result(self, trace: Trace, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if node.op == "placeholder":
            return Flow([Axis() for _ in range(trace.ranks[target])]) if target in trace.ranks else unknown()
        if node.op == "output":
            return self._apply(None, None, args, kwargs)
        if node.op == "call_method":
            result = self._apply(METHODS.get(target), self.ledger, args, kwargs)
            if target not in METHODS and target.endswith("_") and isinstance(args[0], Flow):
                args[0].axes, args[0].open = [], True  # it may have changed its shape in place
            return result
        if node.op != "call_function":
            target = functools.reduce(getattr, target.split("."), trace.root)
        if node.op != "get_attr":
            return self.call(target, *args, **kwargs)
        if isinstance(target, nn.Module):  # on its way into a function
            self._pin_module(target)
        return self.describe(target) if isinstance(target, Tensor) else unknown()

    def _apply(self, rule: Rule | None, context: Any, args: Any, kwargs: Any) -> Any:
        if rule is not None and _accepts(rule, context, args, kwargs):
            try:
                return rule(context, *args, **kwargs)
            except Unprovable:
                pass
        self._unknown_calls += 1
        self._pin([args, kwargs])
        if isinstance(context, Layer):
            self._pin_module(context.module)
        return unknown()

    def _pin_module(self, module: nn.Module) -> None:
        self._pin(map(self.describe, (*module.parameters(), *module.buffers())))

    def _pin(self, values: Iterable[Any]) -> None:
        self.ledger.pin(*axes_in(list(values)))


def _accepts(rule: Rule, context: Any, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(rule).bind(context, *args, **kwargs)
    except TypeError:
        return False
    return True


def _is_dense(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and value.layout == torch.strided and not value.is_nested


def _overlapping(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those that share memory with another, or among their own elements, so that moving one would move more."""
    found, spans = set(), []
    for tensor in tensors:
        if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride())):
            found.add(tensor)
        if tensor.numel():
            reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            spans.append((str(tensor.device), tensor.data_ptr(), reach * tensor.element_size(), tensor))
    end, furthest = ("", 0), None
    for device, start, length, tensor in sorted(spans, key=lambda span: span[:2]):
        if furthest is not None and (device, start) < end:
            found.update((tensor, furthest))
        if (device, start + length) > end:
            end, furthest = (device, start + length), tensor
    return found
