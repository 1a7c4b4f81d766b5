"""An activation, gated or not, between linear layers."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from apex._ops.mlp import MLP, hidden_of
from apex._optimize.patterns.graph import (
    Finding,
    Region,
    add_call,
    descendants,
    is_state,
    meta_of,
    name_of,
    nodes_named,
    owner_of,
    put_in_place,
    shape_of,
)
from apex._optimize.patterns.linear import Linear, linear_at
from apex._optimize.tracing.operators import ARITHMETIC, CURVES

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
_CUTS = frozenset({"chunk", "split", "__getitem__", "contiguous"})
_INSIDE = ARITHMETIC | CURVES | _CUTS | {"relu", "to"}
FUSED_MLP = "fused mlp"


class _Mlp(NamedTuple):
    last: Node
    down: Linear
    between: Region
    form: str
    activation: str
    first: Node
    second: Node | None


def fuse_mlps(graph: Graph) -> Iterator[Finding]:
    yield from map(_fuse, _mlps_in(graph))
    for node in nodes_named(graph, CURVES | {"relu"}):
        if any(
            name_of(user) in ("linear", "") for last in descendants(node, _INSIDE | {"dropout"}) for user in last.users
        ):
            yield Finding(
                "mlp", node.meta["owner"], "it is no known activation, or not alone between two linear layers"
            )


def fuse_gated_mlps(graph: Graph) -> Iterator[Finding]:
    """The others get PyTorch's one operator for their activation, if they spell it out."""
    for mlp in _mlps_in(graph):
        if mlp.form != "plain":
            yield _fuse(mlp)
        elif len(mlp.between.nodes) > 1:
            hidden = add_call(mlp.down.input, hidden_of, mlp.first, None, mlp.form, mlp.activation)
            put_in_place(mlp.down.input, hidden).meta["tensor"] = meta_of(mlp.first)


def _mlps_in(graph: Graph) -> Iterator[_Mlp]:
    return filter(None, map(_mlp_ending_at, nodes_named(graph, ("linear",))))


def _mlp_ending_at(last: Node) -> _Mlp | None:
    down = linear_at(last)
    if down is None or name_of(down.input) not in _INSIDE or len(down.input.users) > 1:
        return None
    region = Region.ending_at(down.input, lambda node: name_of(node) in _INSIDE)
    if region is None or not _is_fusable(region, down, last):
        return None
    for activation, (form, first, second) in itertools.product(_ACTIVATIONS, _forms(region)):
        if region.computes(hidden_of, first, second, form, activation):
            return _Mlp(last, down, region, form, activation, first, second)
    return None


def _fuse(mlp: _Mlp) -> Finding:
    last, down, between, form, activation, first, second = mlp
    finding = Finding("mlp", owner_of([*between.nodes, *between.leaves, last]))
    options = {"down_bias": down.bias, "form": form, "activation": activation, "transposed": down.transposed}
    tensors = _tensors(form, linear_at(first), linear_at(second), down)
    put_in_place(last, add_call(last, fused_mlp, *tensors, **options), FUSED_MLP)
    return finding


def _is_fusable(region: Region, down: Linear, last: Node) -> bool:
    ups: list[Any] = [linear_at(leaf) for leaf in region.leaves]
    names = {name_of(node) for node in region.nodes}
    return (
        len(ups) in (1, 2)
        and all(up and up.input is ups[0].input and up.transposed == down.transposed for up in ups)
        and not is_state(ups[0].input)
        and all(user in region.nodes for leaf in region.leaves for user in leaf.users)
        and len({meta_of(leaf) for leaf in region.leaves}) == 1
        and meta_of(region.leaves[0]).dtype == meta_of(last).dtype
        and region.only_rounds(region.leaves[0])
        # ReLU is not analytic, so nothing may move its corner to where no test would find it.
        and ("relu" not in names or names <= _CUTS | {"relu", "mul", "to"})
    )


def _forms(region: Region) -> list[tuple[str, Node, Any]]:
    if len(region.leaves) == 2:
        return [("separate", *order) for order in itertools.permutations(region.leaves)]  # type: ignore[misc]
    (first,), hidden = region.leaves, meta_of(region.nodes[-1]).shape
    if shape_of(first) == hidden:
        return [("plain", first, None)]
    is_halved = isinstance(hidden[-1], int) and meta_of(first).shape[-1] == 2 * hidden[-1]
    return [("gate_first", first, None), ("up_first", first, None)] if is_halved else []


def _tensors(form: str, first: Any, second: Any, down: Linear) -> tuple[Any, ...]:
    gate, up = (None, first) if form == "plain" else (first, second)
    weights, biases = zip(*[(None, None) if layer is None else (layer.weight, layer.bias) for layer in (gate, up)])
    return first.input, *weights, down.weight, *biases


def fused_mlp(*tensors: Any, down_bias: Tensor | None, form: str, activation: str, transposed: bool) -> Tensor:
    """The tensors are x, the weights of gate, up and down, and the biases of gate and up."""
    return MLP(*tensors, down_bias, form, activation, transposed)
