"""Three linear layers that have one input and meet again, as q, k and v do."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from apex._ops.projections import projections
from apex._optimize.patterns.graph import (
    Finding,
    add_call,
    meta_of,
    name_of,
    nodes_named,
    owner_of,
    put_in_place,
    tensor_inputs,
)
from apex._optimize.patterns.linear import Linear, linear_at

MOST_JOINED_BYTES = 2**23  # of the weights, whose joined copy is kept for backward
_ON_THE_WAY = frozenset({"view", "reshape", "unflatten", "transpose", "permute", "contiguous", "mul"})


def fuse_projections(graph: Graph) -> Iterator[Finding]:
    for x in list(graph.nodes):
        found = {user: linear for user in sorted(x.users) if (linear := linear_at(user)) and linear.input is x}
        nodes = [node for node, linear in found.items() if not linear.transposed and node.users][:3]
        if len(nodes) == 3 and len({meta_of(node).dtype for node in nodes}) == 1 and _meet_again(nodes):
            yield Finding("qkv", owner_of(nodes))
            weights, biases = [found[node].weight for node in nodes], [found[node].bias for node in nodes]
            call = add_call(nodes[0], projections, x, *weights, *biases)
            for index, node in enumerate(nodes):
                put_in_place(node, call, item=index)


def _meet_again(nodes: list[Node]) -> bool:
    """Or else each might have a backward pass of its own, which one autograd node could not serve."""
    sources = {node: {node} for node in nodes}
    for node in nodes[0].graph.nodes:
        if node.op != "output" and node not in sources:
            sources[node] = set().union(*[sources.get(other, ()) for other in node.all_input_nodes])
    return any(len(found) == 3 for found in sources.values())


def join_projections(graph: Graph) -> Iterable[Finding]:
    """Narrow ones that go straight into attention become one of PyTorch's products. That needs no node in Python."""
    for attention in nodes_named(graph, ("scaled_dot_product_attention",)):
        nodes = list(map(_origin_of, attention.args[:3]))
        linears = [linear for node in nodes if len(node.users) == 1 and (linear := linear_at(node))]
        if len(set(nodes)) == len(linears) == 3 and _can_be_joined(linears):
            x, weights, biases, _ = zip(*linears)
            call = add_call(nodes[0], joined, x[0], weights, biases)
            for index, node in enumerate(nodes):
                put_in_place(node, call, item=index)
    return ()


def _can_be_joined(linears: list[Linear]) -> bool:
    kinds = {(x, meta_of(weight).dtype, bias and meta_of(bias).dtype, turned) for x, weight, bias, turned in linears}
    weights: list[Any] = [meta_of(linear.weight) for linear in linears]
    size = sum(math.prod(weight.shape) * weight.dtype.itemsize for weight in weights)
    return len(kinds) == 1 and not linears[0].transposed and size <= MOST_JOINED_BYTES


def _origin_of(node: Any) -> Node:
    while name_of(node) in _ON_THE_WAY and len(node.users) == len(tensor_inputs(node)) == 1:
        (node,) = tensor_inputs(node)
    return node


def joined(x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Any, ...]) -> tuple[Tensor, ...]:
    product = F.linear(x, torch.cat(weights), None if biases[0] is None else torch.cat(biases))
    return product.split_with_sizes([weight.shape[0] for weight in weights], -1)
