"""A traced graph with its patterns replaced, as a function. Layers that trace alike share one."""

import concurrent.futures
import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from apex._optimize.idle_autocast import is_idle, without_autocast
from apex._optimize.patterns.add_norm import fuse_sums
from apex._optimize.patterns.attention import route_attention
from apex._optimize.patterns.float8 import narrow_products
from apex._optimize.patterns.graph import Finding, sort_nodes
from apex._optimize.patterns.head import defer_logits
from apex._optimize.patterns.linear import respell_linears
from apex._optimize.patterns.mlp import fuse_gated_mlps, fuse_mlps
from apex._optimize.patterns.norm import fuse_long_norms, fuse_norms
from apex._optimize.patterns.projections import fuse_projections, join_projections
from apex._optimize.patterns.rope import fuse_ropes
from apex._optimize.playback import played_back, sum_gradients_inside
from apex._optimize.tracing.inference import Ambience, rehearsal_of
from apex._runtime.gate import backend
from apex._runtime.one_node import LEAST_NODES

Patterns = Mapping[str, Callable[[fx.Graph], Iterable[Finding]]]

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

# A small call waits for the host, where an autograd node in Python costs more than a few of PyTorch's own.
# So it gets such a node only for many operations, and otherwise fewer of PyTorch's.
LIGHT_PATTERNS: Patterns = {
    "head": defer_logits,
    "norm": fuse_long_norms,
    "mlp": fuse_gated_mlps,
    "rope": fuse_ropes,
    "qkv": join_projections,
}
# Elements of its largest argument. A GPU passes over so many in microseconds, so the other patterns save it little.
SMALL = {"cuda": 2**22}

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
        _remembered[key] = _for_every_size(graph, kinds, ambience)
    return _remembered[key]


def _for_every_size(graph: fx.Graph, kinds: Collection[str], ambience: Ambience) -> Program:
    # Even with nothing fused, a graph takes less host time than the modules that it stands for.
    light = functools.partial(_built, copy.deepcopy(graph), LIGHT_PATTERNS, kinds, ambience, least_fused=0)
    run, findings = _built(graph, PATTERNS, kinds, ambience, least_fused=1)
    has_fp8 = any(finding.kind == "fp8" and not finding.left_because for finding in findings)
    if run and ambience.device_type in SMALL and not has_fp8:  # which has a rule of its own for size
        run = _by_size(run, functools.cache(light), SMALL[ambience.device_type])
    return Program(run, findings)


def _by_size(full: Callable[..., Any], light: Callable[[], Program], small: int) -> Callable[..., Any]:
    def run(inputs: Sequence[Tensor], state: Sequence[Tensor], report: Any) -> Any:
        is_small = max(map(Tensor.numel, inputs)) < small and backend() != "triton"
        return ((is_small and light().run) or full)(inputs, state, report)

    return run


def _built(
    graph: fx.Graph, patterns: Patterns, kinds: Collection[str], ambience: Ambience, least_fused: int
) -> Program:
    # The patterns compute examples, which the caller's autocast, modes and profiler must not see.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        error = (future := thread.submit(_rewritten, graph, patterns, kinds, ambience, least_fused)).exception()
    failure = Finding("", "", f"its fused form failed a trial, with {type(error).__name__}: {error}")
    return Program(None, (failure,)) if error else future.result()


def _rewritten(
    graph: fx.Graph, patterns: Patterns, kinds: Collection[str], ambience: Ambience, least_fused: int
) -> Program:
    rehearse = rehearsal_of(graph, ambience)
    respell_linears(graph)
    findings: list[Finding] = []
    for kind, fuse in patterns.items():
        if kind in kinds:
            findings += fuse(graph)
            sort_nodes(graph)
    fused = [finding.kind for finding in findings if not finding.left_because]
    if len(fused) < least_fused:
        return Program(None, tuple(findings))
    for node in reversed(graph.nodes):
        if not node.users and "size" in node.meta:
            graph.erase_node(node)
    route_attention(graph)
    casts_nothing = is_idle(graph, ambience.autocast)
    keeps_state = "head" in fused or "fp8" in fused
    if repeats := ambience.has_gradients and not keeps_state and len(fused) >= LEAST_NODES:
        sum_gradients_inside(graph)
    run = fx.GraphModule(nn.Module(), graph).forward
    run = played_back(run) if repeats else run
    rehearse(run := without_autocast(run) if casts_nothing else run)
    return Program(run, tuple(findings))
