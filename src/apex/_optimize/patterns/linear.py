"""The spellings of a linear layer, all rewritten as `F.linear` so that other patterns need know only that."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from apex._optimize.patterns.graph import add_call, is_state, meta_of, name_of, nodes_named, put_in_place, shape_of

_TRANSPOSES = ("t", "T", "mT")


class Linear(NamedTuple):
    input: Node
    weight: Node
    bias: Node | None
    transposed: bool  # the weight is stored as (in, out)


def linear_at(node: Any) -> Linear | None:
    """If `node` is a linear map whose weight and bias are a module's own tensors."""
    if name_of(node) != "linear":
        return None
    given = dict(zip(("input", "weight", "bias"), node.args), **node.kwargs)
    weight, bias = given["weight"], given.get("bias")
    if transposed := name_of(weight) in _TRANSPOSES:
        weight = weight.args[0]
    if not is_state(weight) or len(meta_of(weight).shape) != 2:
        return None
    if bias is not None and not (is_state(bias) and shape_of(bias) == meta_of(node).shape[-1:]):
        return None
    return Linear(given["input"], weight, bias, transposed)


def respell_linears(graph: Graph) -> None:
    for node in nodes_named(graph, ("addmm", "matmul", "__matmul__", "mm")):
        if node.kwargs or len(shape_of(node.args[-1]) or ()) != 2:
            continue
        bias, x, matrix = node.args if name_of(node) == "addmm" else (None, *node.args)
        if bias is not None and shape_of(bias) != meta_of(node).shape[-1:]:
            continue
        if name_of(matrix) in _TRANSPOSES and is_state(matrix.args[0]):  # type: ignore[union-attr]
            weight = matrix.args[0]  # type: ignore[union-attr]
        elif is_state(matrix):
            weight = add_call(node, torch.t, matrix)
            weight.meta.update(name="t", tensor=meta_of(matrix)._replace(shape=meta_of(matrix).shape[::-1]))
        else:
            continue
        last, x = _without_flattening(node, x)
        put_in_place(last, add_call(last, F.linear, x, weight, bias), "linear")
    for node in nodes_named(graph, ("add",)):
        _absorb_bias(node)


def _without_flattening(product: Node, x: Any) -> tuple[Node, Node]:
    """The result and the input, outside any reshaping to rows and back."""
    after = next(iter(product.users))
    if len(product.users) == 1 and all(name_of(node) in ("view", "reshape", "flatten") for node in (x, after)):
        before = meta_of(x.args[0]).shape
        if before[-1:] == meta_of(x).shape[-1:] and meta_of(after).shape == before[:-1] + meta_of(product).shape[-1:]:
            return after, x.args[0]
    return product, x


def _absorb_bias(total: Node) -> None:
    product, bias = (*total.args, None)[:2]
    linear = linear_at(product)
    if (
        linear
        and linear.bias is None
        and len(product.users) == 1  # type: ignore[union-attr]
        and not total.kwargs
        and is_state(bias)
        and shape_of(bias) == meta_of(total).shape[-1:]
        and meta_of(total) == meta_of(product)
    ):
        weight = product.all_input_nodes[1]  # type: ignore[union-attr]
        put_in_place(total, add_call(total, F.linear, linear.input, weight, bias), "linear")
