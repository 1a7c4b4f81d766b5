"""A traced graph with its patterns replaced, as a function. Layers that trace alike share one."""

import concurrent.futures
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import fx, nn

from apex._optimize.patterns.add_norm import fuse_sums
from apex._optimize.patterns.float8 import narrow_products
from apex._optimize.patterns.graph import Finding, sort_nodes
from apex._optimize.patterns.head import defer_logits
from apex._optimize.patterns.linear import respell_linears
from apex._optimize.patterns.mlp import fuse_mlps
from apex._optimize.patterns.norm import fuse_norms
from apex._optimize.patterns.projections import fuse_projections
from apex._optimize.patterns.rope import fuse_ropes
from apex._optimize.tracing.inference import Ambience, rehearsal_of

# In the order in which they are tried: the later ones build on fused norms.
PATTERNS = {
    "head": defer_logits,
    "norm": fuse_norms,
    "mlp": fuse_mlps,
    "rope": fuse_ropes,
    "add_norm": fuse_sums,
    "qkv": fuse_projections,
    "fp8": narrow_products,
}

_MOST_REMEMBERED = 256


class Program(NamedTuple):
    run: Callable[..., Any] | None  # None if nothing was fused
    findings: tuple[Finding, ...]


_remembered: dict[Any, Program] = {}


def program_for(graph: fx.Graph, kinds: Collection[str], ambience: Ambience) -> Program:
    described = [(node.target, repr((node.args, node.kwargs, node.meta))) for node in graph.nodes]
    if (key := (frozenset(kinds), ambience, *described)) not in _remembered:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        # The patterns compute examples, which the caller's autocast, modes and profiler must not see.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            error = (future := thread.submit(_rewritten, graph, kinds, ambience)).exception()
        failure = Finding("", "", f"its fused form failed a trial, with {type(error).__name__}: {error}")
        _remembered[key] = Program(None, (failure,)) if error else future.result()
    return _remembered[key]


def _rewritten(graph: fx.Graph, kinds: Collection[str], ambience: Ambience) -> Program:
    rehearse = rehearsal_of(graph, ambience)
    respell_linears(graph)
    findings: list[Finding] = []
    for kind, fuse in PATTERNS.items():
        if kind in kinds:
            findings += fuse(graph)
            sort_nodes(graph)
    if all(finding.left_because for finding in findings):
        return Program(None, tuple(findings))
    for node in reversed(graph.nodes):
        if not node.users and "size" in node.meta:
            graph.erase_node(node)
    rehearse(run := fx.GraphModule(nn.Module(), graph).forward)
    return Program(run, tuple(findings))
