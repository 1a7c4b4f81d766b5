"""Linear layers, alone or as the other patterns have joined them, whose products gain by 8 bits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from apex._ops.float8.operations import FLOAT8_LINEARS, FLOAT8_MLP, circumstances
from apex._ops.projections import projections
from apex._optimize import float8_rule
from apex._optimize.float8_rule import gaining_tokens, warn_of_no_products, why_not
from apex._optimize.patterns.graph import Finding, meta_of
from apex._optimize.patterns.linear import linear_at
from apex._optimize.patterns.mlp import fused_mlp
from apex._runtime.precision import HALF_DTYPES
from apex.nn.functional import float8_linear


def narrow_products(graph: Graph) -> Iterator[Finding]:
    for node in graph.nodes:
        if node.target is fused_mlp:
            *joined, down = [weight for weight in node.args[1:4] if weight is not None]
            yield from _narrow(node, mlp_in_float8, [joined, [down]], node.kwargs["transposed"], node)
        elif node.target is projections:
            yield from _narrow(node, projections_in_float8, [node.args[1:4]], False, next(iter(node.users)))
        elif linear := linear_at(node):
            yield from _narrow(node, linear_in_float8, [[linear.weight]], linear.transposed, node)


def _narrow(node: Node, function: Any, layers: Sequence[Any], transposed: bool, result: Node) -> Iterator[Finding]:
    """Each of the layers is a list of weights that share an input."""
    shapes: Any = [[meta_of(weight).shape[:: -1 if transposed else 1] for weight in layer] for layer in layers]
    joined = [(sum(outputs for outputs, _ in layer), layer[0][1]) for layer in shapes]
    weights, (_, dtype, device) = [weight for layer in layers for weight in layer], meta_of(result)
    hidden_parts = [joined[-1][1], *[outputs for outputs, _ in shapes[0]]]
    if not float8_rule.has_products(device):
        warn_of_no_products(device)
        why = "its device has no fp8 products"
    elif dtype not in HALF_DTYPES or len({meta_of(weight).dtype for weight in weights}) > 1:
        why = "its products were not in 16 bits"
    elif not (why := why_not(joined, hidden_parts)):
        node.target, node.args = function, (*gaining_tokens(joined), *node.args)
    return (Finding("fp8", weight.meta["owner"], why) for weight in weights)


def linear_in_float8(least: int, most: int, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (float8_linear if _has_tokens(least, most, input) else F.linear)(input, weight, bias)


def projections_in_float8(least: int, most: int, x: Tensor, *others: Any) -> Sequence[Tensor]:
    if not _has_tokens(least, most, x):
        return projections(x, *others)
    return FLOAT8_LINEARS.outputs((x, *others, False, *circumstances(x, others[:3])))


def mlp_in_float8(least: int, most: int, x: Tensor, *others: Any, **options: Any) -> Tensor:
    if not _has_tokens(least, most, x):
        return fused_mlp(x, *others, **options)
    gate, up, down = [w.t() if options["transposed"] and w is not None else w for w in others[:3]]
    form, biases = options["form"], others[3:]
    first, second, bias = (up, None, biases[1]) if form == "plain" else (gate, up, biases[0])
    if form == "separate":
        form = "gate_first"
        if any(each is not None for each in biases):
            bias = torch.cat([gate.new_zeros(gate.shape[0]) if each is None else each for each in biases])
    tensors = x, first, second, down, bias, options["down_bias"]
    return FLOAT8_MLP(*tensors, form, options["activation"], *circumstances(x, (first, second)))


def _has_tokens(least: int, most: int, x: Tensor) -> bool:
    tokens = x.numel() // x.shape[-1]
    if not torch.compiler.is_compiling():
        return least <= tokens <= most
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, but Dynamo has

    return guard_or_false(least <= tokens) and guard_or_false(tokens <= most)  # not if it depends on the data
