"""The residual sum before a fused norm, with the dropout and the bias before that."""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from apex._optimize.patterns.graph import (
    Finding,
    add_call,
    is_state,
    meta_of,
    name_of,
    nodes_named,
    owner_of,
    put_in_place,
    shape_of,
)
from apex._optimize.patterns.linear import linear_at
from apex._optimize.patterns.mlp import FUSED_MLP
from apex._optimize.patterns.norm import FUSED_NORM
from apex.nn.functional import add_layer_norm, add_rms_norm


def fuse_sums(graph: Graph) -> Iterator[Finding]:
    for norm in nodes_named(graph, (FUSED_NORM,)):
        x, width, centred = norm.args
        options: dict[str, Any] = dict(norm.kwargs)
        if "gate" in options or not all(is_state(node) for node in norm.all_input_nodes if node is not x):
            continue
        fused = add_layer_norm if centred else add_rms_norm
        if _is_sum(x):
            finding = Finding("add_norm", owner_of([x, norm]))  # type: ignore[list-item]
            branch, residual = sorted(x.args, key=_saving, reverse=True)  # type: ignore[union-attr]
            call = add_call(x, fused, _peeled(branch, options), residual, width, **options)  # type: ignore[arg-type]
            put_in_place(norm, call, item=0)
            if x.users:  # type: ignore[union-attr]
                put_in_place(x, call, item=1)  # type: ignore[arg-type]
            yield finding
        elif sums := [user for user in x.users if _is_sum(user) and user > norm]:  # type: ignore[union-attr]
            _pass_through(norm, add_call(norm, fused, x, None, width, **options), sums)


def _is_sum(node: Any) -> bool:
    return (
        name_of(node) == "add"
        and not node.kwargs
        and len(node.all_input_nodes) == len(node.args) == 2
        and all(shape_of(term) == shape_of(node) and meta_of(term).device == meta_of(node).device for term in node.args)
        and all(meta_of(term).dtype.is_floating_point for term in node.args)
    )


def _saving(term: Any) -> int:
    """How much of this term the fused sum could take over."""
    return 0 if len(term.users) > 1 else {"dropout": 2, "linear": 1, FUSED_MLP: 1}.get(name_of(term), 0)


def _peeled(branch: Any, options: dict[str, Any]) -> Node:
    """The branch before its dropout and its bias, which move into the options."""
    if name_of(branch) == "dropout" and len(branch.users) == 1 and branch.kwargs["p"] < 1:
        options["dropout"] = branch.kwargs["p"]
        branch = branch.args[0]
    if len(branch.users) == 1 and (linear := linear_at(branch)) and linear.bias is not None:
        options["input_bias"] = linear.bias
        branch.args, branch.kwargs = tuple(branch.all_input_nodes[:2]), {}
    elif len(branch.users) == 1 and name_of(branch) == FUSED_MLP and branch.kwargs["down_bias"] is not None:
        options["input_bias"] = branch.kwargs["down_bias"]
        branch.update_kwarg("down_bias", None)
    return branch


def _pass_through(norm: Node, call: Node, sums: list[Node]) -> None:
    """The residual stream runs through the norm's node, whose backward then adds the two gradients."""
    x = call.all_input_nodes[0]
    stream = add_call(norm, operator.getitem, call, 1)
    stream.meta["tensor"] = meta_of(x)
    for user in sums:
        user.replace_input_with(x, stream)
    put_in_place(norm, call, item=0)
