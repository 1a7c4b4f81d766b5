"""Rotary embeddings: of q and k together where they share their tables, and with the norm of each head before."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from apex._optimize.patterns.graph import (
    Finding,
    Region,
    add_call,
    ancestors,
    descendants,
    meta_of,
    name_of,
    nodes_named,
    owner_of,
    put_in_place,
    shape_of,
)
from apex._optimize.patterns.norm import FUSED_NORM
from apex._optimize.tracing.operators import MOVES
from apex.nn.functional import rotary_embedding

_INSIDE = MOVES | {"add", "sub", "mul", "neg", "to"}
_EITHER = (False, True)
_TURN = "fused rope"


class Tables(NamedTuple):
    """As the model multiplies by them, and what makes them those of `rotary_embedding`."""

    cos: Any
    sin: Any
    interleaved: bool
    heads_dim: int
    are_halved: bool  # they have one column for each pair
    turns_back: bool


class Turn(NamedTuple):
    node: Node  # stands for the result until its partner has been looked for
    tables: Tables


def fuse_ropes(graph: Graph) -> Iterator[Finding]:
    turns = [turn for product in nodes_named(graph, ("mul",)) if (turn := _turn_around(product))]
    while turns:
        first = turns.pop(0)
        second = next((turn for turn in turns if _can_pair(first, turn)), None)
        if second:
            turns.remove(second)
        nodes = [first.node, *([second.node] if second else [])]
        yield Finding("rope", owner_of(nodes))
        _fuse(nodes, first.tables)


def _turn_around(product: Node) -> Turn | None:
    for last, x in itertools.product(descendants(product, _INSIDE), ancestors(product, _INSIDE)):
        shape = shape_of(x)
        if not shape or len(shape) != 4 or shape != shape_of(last) or not isinstance(shape[-1], int):
            continue
        moved = set(descendants(x, _INSIDE)) - {x}
        region = Region.ending_at(last, moved.__contains__)
        if region is None or len(region.leaves) != 3 or x not in region.leaves or not region.only_rounds(x):
            continue
        for tables in _candidates(x, [leaf for leaf in region.leaves if leaf is not x]):
            if region.computes(lambda *given: turned(*given)[0], x, None, *tables):
                owner = owner_of(region.nodes)
                node = put_in_place(last, add_call(last, turned, x, None, tables.cos, tables.sin), _TURN)
                node.meta["owner"] = owner
                return Turn(node, tables)
    return None


def _candidates(x: Node, tables: list[Node]) -> Iterator[Tables]:
    shape, given = meta_of(x).shape, shape_of(tables[0])
    if not given or given != shape_of(tables[1]) or len(given) > 4 or not isinstance(width := given[-1], int):
        return
    table = (1,) * (4 - len(given)) + given
    for heads_dim, are_halved in itertools.product((1, 2), (False, True)):
        turned_width = width * (1 + are_halved)
        if (
            table[0] in (1, shape[0])
            and (table[heads_dim], table[3 - heads_dim]) == (1, shape[3 - heads_dim])
            and turned_width % 2 == 0
            and turned_width <= shape[3]  # type: ignore[operator]
        ):
            for (cos, sin), interleaved, back in itertools.product((tables, tables[::-1]), _EITHER, _EITHER):
                yield Tables(cos, sin, interleaved, heads_dim, are_halved, back)


def _can_pair(first: Turn, second: Turn) -> bool:
    (q, k), heads_dim = (meta_of(turn.node) for turn in (first, second)), first.tables.heads_dim
    return (
        first.tables == second.tables
        and q.dtype == k.dtype
        and all(q.shape[dim] == k.shape[dim] for dim in (0, 3 - heads_dim, 3))
        and not _needs(second.node, first.node)
        and not _needs(first.node, second.node)
    )


def _needs(node: Node, other: Node) -> bool:
    seen: set[Node] = set()
    pending = [node]
    while pending:
        new = set(pending.pop().all_input_nodes) - seen
        seen |= new
        pending += new
    return other in seen


def _fuse(nodes: list[Node], tables: Tables) -> None:
    inputs: list[Any] = [node.args[0] for node in nodes]
    options: dict[str, Any] = {"output_dtype": meta_of(nodes[0]).dtype}
    norms = [_norm_before(x) for x in inputs]
    settings = {norm and (norm.kwargs["eps"], norm.kwargs["zero_centered"]) for norm in norms}
    if len(settings) == 1 and (shared := settings.pop()) and shared[0] is not None:
        options.update(norm=True, eps=shared[0], zero_centered=shared[1])
        for index, (x, norm) in enumerate(zip(inputs, norms)):
            options[("q_weight", "k_weight")[index]] = norm.kwargs["weight"]
            inputs[index] = norm.args[0] if x is norm else add_call(x, torch.transpose, norm.args[0], 1, 2)
    fused = add_call(nodes[0], turned, *(*inputs, None)[:2], *nodes[0].args[2:], *tables[2:], **options)
    for index, node in enumerate(nodes):
        put_in_place(node, fused, item=index)


def _norm_before(x: Any) -> Any:
    """The RMS norm that only the rotation uses, perhaps by way of swapping heads and positions."""
    if name_of(x) == "transpose" and len(x.users) == 1 and {dim % 4 for dim in x.args[1:]} == {1, 2}:
        x = x.args[0]
    is_plain = name_of(x) == FUSED_NORM and not x.args[2] and "gate" not in x.kwargs
    return x if is_plain and len(x.users) == 1 else None


def turned(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    heads_dim: int,
    are_halved: bool,
    turns_back: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if cos.dim() < 4:
        cos, sin = (table[(None,) * (4 - table.dim())] for table in (cos, sin))
    if turns_back:
        sin = -sin
    if are_halved:
        cos, sin = (torch.stack((table, table), -1 if interleaved else -2).flatten(-2) for table in (cos, sin))
    return rotary_embedding(q, k, cos, sin, interleaved=interleaved, heads_dim=heads_dim, **options)
