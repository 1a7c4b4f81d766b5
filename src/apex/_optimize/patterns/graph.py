"""What every pattern uses: parts of a graph, the test that a part equals a function, and replacing it."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from apex._optimize.tracing.signature import Meta
from apex._optimize.tracing.sizes import EXAMPLES, Shape, value_of, values_of

# Constants such as sqrt(2 / pi) are written with eight digits or more. A float32 result has seven.
TOLERANCE = 1e-7
# An epsilon shows at small inputs, and a soft cap at large ones.
SCALES = (1.0, 1e-2, 1e-4, 1e-6, 1e-9, 4.0, 30.0, 1e3, 1e6, 1e12)


class Finding(NamedTuple):
    kind: str
    path: str  # relative to the traced module
    left_because: str = ""


def name_of(node: Any) -> str:
    """Of a recorded or fused operation. Empty for an input, a size or a constant."""
    return node.meta.get("name", "") if isinstance(node, Node) else ""


def meta_of(node: Any) -> Meta:
    return node.meta["tensor"]


def shape_of(node: Any) -> Shape | None:
    meta = node.meta.get("tensor") if isinstance(node, Node) else None
    return meta.shape if isinstance(meta, Meta) else None


def tensor_inputs(node: Node) -> list[Node]:
    return [other for other in node.all_input_nodes if "tensor" in other.meta]


def is_state(node: Any) -> bool:
    return isinstance(node, Node) and "is_state" in node.meta


def owner_of(nodes: Iterable[Node]) -> str:
    """The innermost module that runs them all."""
    shared = []
    for parts in zip(*(node.meta["owner"].split(".") for node in nodes)):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return ".".join(shared)


def ancestors(node: Node, through: Collection[str]) -> list[Node]:
    """What `node` is made of by operations of these names, earliest first."""
    found: set[Node] = set()
    pending = [node]
    while pending:
        for other in tensor_inputs(pending.pop()):
            if other not in found:
                found.add(other)
                pending += [other] if name_of(other) in through else []
    return sorted(found)


def descendants(node: Node, through: Collection[str]) -> list[Node]:
    """`node` and what operations of these names make of it, latest first."""
    found, pending = {node}, [node]
    while pending:
        users = [user for user in pending.pop().users if name_of(user) in through and user not in found]
        found.update(users)
        pending += users
    return sorted(found, reverse=True)


class Region(NamedTuple):
    """Operations, in order, of which only the last is used by any other."""

    nodes: list[Node]
    leaves: list[Node]

    @classmethod
    def ending_at(cls, last: Node, is_inside: Callable[[Node], bool]) -> "Region | None":
        inside, leaves, pending = {last}, set(), [last]
        while pending:
            for other in tensor_inputs(pending.pop()):
                if other not in inside and is_inside(other):
                    inside.add(other)
                    pending.append(other)
                elif other not in inside:
                    leaves.add(other)
        is_closed = all(user in inside for node in inside - {last} for user in node.users)
        return cls(sorted(inside), sorted(leaves)) if is_closed and shape_of(last) else None

    def only_rounds(self, first: Node) -> bool:
        """Whether its casts could be left out: none is coarser than both ends, or finer than a kernel's float32."""
        allowed = {meta_of(first).dtype, meta_of(self.nodes[-1]).dtype, torch.float32}
        results = [meta_of(node).dtype for node in self.nodes if shape_of(node) is not None]
        ends = [meta_of(node) for node in (*self.leaves, self.nodes[-1])]
        return (
            allowed.issuperset(results)
            and all(end.dtype.is_floating_point and end.dtype.itemsize > 1 for end in ends)
            and len({end.device for end in ends}) == 1
            and (torch.float64 not in {end.dtype for end in ends} or len({end.dtype for end in ends}) == 1)
        )

    def computes(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> bool:
        """Whether it equals this call on its leaves, in float64, at random points of every size.

        Two analytic functions that agree at a random point agree everywhere, with probability 1.
        """
        generator = torch.Generator().manual_seed(0)
        for scale in SCALES:
            leaves = {
                leaf: torch.randn(values_of(meta_of(leaf).shape, EXAMPLES[0]), generator=generator, **_EXACT) * scale
                for leaf in self.leaves
            }
            found = self._evaluate(leaves)
            expected = function(*map_arg(args, leaves.__getitem__), **map_arg(kwargs, leaves.__getitem__))
            if found.shape != expected.shape or not found.numel():
                return False
            slack = TOLERANCE * (expected.abs() + expected.abs().mean())
            if not ((found - expected).abs() <= slack).all():
                return False
        return True

    def _evaluate(self, leaves: dict[Node, Tensor]) -> Tensor:
        values: dict[Node, Any] = dict(leaves)

        def value(node: Node) -> Any:
            return values[node] if node in values else value_of(node.meta["size"], EXAMPLES[0])

        for node in self.nodes:
            args, kwargs = map_arg(node.args, value), dict(map_arg(node.kwargs, value))
            kwargs.pop("dtype", None)
            function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
            values[node] = args[0] if name_of(node) == "to" else function(*args, **kwargs)
        return values[self.nodes[-1]]


_EXACT: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}


def nodes_named(graph: Graph, names: Collection[str]) -> Iterator[Node]:
    """Those that are still in use when their turn comes."""
    return (node for node in list(graph.nodes) if name_of(node) in names and node.users)


def add_call(near: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    with near.graph.inserting_before(near):
        return near.graph.call_function(function, args, kwargs)


def put_in_place(old: Node, new: Node, name: str = "", item: int | None = None) -> Node:
    """Whatever used `old` now uses `new`, or an item of it."""
    if item is not None:
        new = add_call(old, operator.getitem, new, item)
    new.meta.update(tensor=meta_of(old), name=name, owner=old.meta.get("owner", ""))
    old.replace_all_uses_with(new)
    remove_unused(old)
    return new


def remove_unused(node: Node) -> None:
    pending = [node]
    while pending:
        node = pending.pop()
        if not node.users and name_of(node):
            pending += node.all_input_nodes
            node.meta["name"] = ""
            node.graph.erase_node(node)


def sort_nodes(graph: Graph) -> None:
    """Move each node behind those that it needs, and otherwise keep the order, which random numbers follow."""
    order: dict[Node, None] = {}

    def place(node: Node) -> None:
        if node not in order:
            for other in node.all_input_nodes:
                place(other)
            order[node] = None

    for node in list(graph.nodes):
        place(node)
    nodes: Sequence[Node] = list(order)
    for node in nodes[:-1]:
        nodes[-1].prepend(node)
