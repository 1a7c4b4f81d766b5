"""Three linear layers that have one input and meet again, as q, k and v do."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from apex._ops.projections import projections
from apex._optimize.patterns.graph import Finding, add_call, meta_of, owner_of, put_in_place
from apex._optimize.patterns.linear import linear_at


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
