"""Costs convolutions in traces without strides and padding, as PyTorch wrote them up to 2.0.

Backward's operators get the input, the weight and the output's gradient. Those shapes are all that a cost needs.
"""

import collections
import functools
import re
from typing import NamedTuple

from apex.pyprof._calls import Call, TensorSpec
from apex.pyprof._costs.convolution import between_shapes, times
from apex.pyprof._costs.registry import Cost, Formula
from apex.pyprof._read.spans import Node, Op, lineage
from apex.pyprof._read.trace import Trace

_CONVOLUTION = re.compile(r"aten::(\w*_)?conv(olution|\dd|_transpose|_depthwise|_dilated)\w{0,40}")
_GENERIC = ("aten::convolution", "aten::_convolution")
_INPUT_FIRST = ("aten::cudnn", "aten::miopen", "aten::mkldnn", "aten::_nnpack")  # the others begin with the gradient
_ONE_GRADIENT = ("_backward_input", "_backward_weight", "_backward_weights")


class _Shapes(NamedTuple):
    x: TensorSpec
    weight: TensorSpec
    output: tuple[int, ...]
    transposed: bool

    def cost(self, count: int, call: Call) -> Cost:
        return times(between_shapes(*self), count)


def complete_convolutions(trace: Trace) -> None:
    ops = trace.ops()
    bare = [op for op in ops if "conv" in op.name and _CONVOLUTION.fullmatch(op.name) and _lacks_settings(op.call)]
    flowing = _gradient_shapes(ops) if bare else set()
    by_forward: dict[Op, _Shapes] = {}
    by_sizes: dict[object, set[_Shapes]] = collections.defaultdict(set)
    for op in bare:
        if op.name.endswith("_backward") and len(op.call.tensors) > 2:
            node = next((outer for outer in reversed(lineage(op)) if type(outer) is Node), None)
            forward = lineage(node and node.forward)
            shapes = _shapes_of(op, forward)
            _cost_backward(op, shapes, flowing)
            by_forward |= dict.fromkeys((outer for outer in forward if _CONVOLUTION.fullmatch(outer.name)), shapes)
            by_sizes[_sizes(shapes.x, shapes.weight)].add(shapes)
    for op in filter(_bears_forward_cost, bare):
        known = by_sizes[_sizes(*op.call.tensors[:2])]
        own = next((by_forward[outer] for outer in reversed(lineage(op)) if outer in by_forward), None)
        if own in known or len(known) == 1:  # PyTorch 1.8 has no sequence numbers, so equal sizes must do
            _give_cost(op, own if own and own in known else next(iter(known)), 1)


def _lacks_settings(call: Call) -> bool:
    return len(call.tensors) > 1 and not any(type(argument) is tuple for argument in call.args)


def _gradient_shapes(ops: list[Op]) -> set[tuple[int, ...]]:
    """Those that autograd hands to its nodes. Empty if the trace does not show the weights'."""
    bodies = [op.body for op in ops if type(op) is Node and op.body and op.body.call.tensors]
    shows_weights = any(body.name.endswith("AccumulateGrad") for body in bodies)
    return {tensor.shape for body in bodies for tensor in body.call.tensors} if shows_weights else set()


def _shapes_of(backward: Op, forward: list[Op]) -> _Shapes:
    first, second, weight = backward.call.tensors[:3]
    x, gradient = (first, second) if backward.name.startswith(_INPUT_FIRST) else (second, first)
    named = any("transpose" in op.name for op in (*forward, backward) if _CONVOLUTION.fullmatch(op.name))
    grows = gradient.shape[1:2] != weight.shape[:1] or (x.shape[1:2] == weight.shape[:1] and gradient.numel > x.numel)
    return _Shapes(x, weight, gradient.shape, named or (grows and not forward))


def _cost_backward(op: Op, shapes: _Shapes, flowing: set[tuple[int, ...]]) -> None:
    """Without an operator for each gradient, one counts as computed if a gradient of its shape reaches any node."""
    parts = [child for child in op.children if child.name.endswith(_ONE_GRADIENT)]
    for part in parts:
        _give_cost(part, shapes, 1)
    if not parts:
        _give_cost(op, shapes, (shapes.x.shape in flowing) + (shapes.weight.shape in flowing) or 2)


def _bears_forward_cost(op: Op) -> bool:
    if op.name in _GENERIC or "backward" in op.name:
        return op.name in _GENERIC
    is_innermost = not any(_CONVOLUTION.fullmatch(child.name) for child in op.children)
    return is_innermost and not any(outer.name in _GENERIC for outer in lineage(op))


def _sizes(x: TensorSpec, weight: TensorSpec) -> object:
    """Equal for a 1-D convolution and the 2-D one that it becomes."""
    return x.dtype, *(tuple(size for size in tensor.shape if size != 1) for tensor in (x, weight))


def _give_cost(op: Op, shapes: _Shapes, count: int) -> None:
    op.known = (Formula(functools.partial(shapes.cost, count), "convolution"),)
    op.call = Call(op.name, op.call.args)  # costs are remembered by call, and equal calls may differ in their strides
