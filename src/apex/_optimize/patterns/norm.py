"""Layer norm and RMS norm over the last dimension, however they are spelled."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from apex._optimize.patterns.graph import (
    Finding,
    Region,
    add_call,
    ancestors,
    descendants,
    is_state,
    meta_of,
    name_of,
    nodes_named,
    owner_of,
    put_in_place,
    shape_of,
    tensor_inputs,
)
from apex._optimize.tracing.operators import ARITHMETIC, NORM_CORES
from apex.nn.functional import layer_norm, rms_norm

_INSIDE = ARITHMETIC | NORM_CORES | {"to", "silu", "sigmoid", "unsqueeze", "statistic"}
FUSED_NORM = "fused norm"


def fuse_norms(graph: Graph) -> Iterator[Finding]:
    for core in nodes_named(graph, NORM_CORES):
        if finding := _fuse_around(core):
            yield finding
    for core in nodes_named(graph, NORM_CORES):
        yield Finding("norm", core.meta["owner"], f"its `{name_of(core)}` is part of no norm that is known")


def fuse_long_norms(graph: Graph) -> Iterator[Finding]:
    """Those that are more than one operator."""
    for core in nodes_named(graph, NORM_CORES):
        if not _is_one_operator(core) and (finding := _fuse_around(core)):
            yield finding


def _is_one_operator(core: Node) -> bool:
    """A layer norm with a module's own weights, and without a cast, be it autocast's."""
    x, *weights = tensor_inputs(core)
    return (
        name_of(core) == "layer_norm"
        and all(map(is_state, weights))
        and "to" not in map(name_of, (x, *core.users))
        and {meta_of(node).dtype for node in (core, x, *weights)} == {_dtype_used(core)}
    )


def _fuse_around(core: Node) -> Finding | None:
    """The largest region first, so that the casts at both ends are part of it."""
    for last, x in itertools.product(descendants(core, _INSIDE), ancestors(core, _INSIDE)):
        shape = shape_of(x)
        if is_state(x) or not shape or shape != shape_of(last) or not isinstance(shape[-1], int):
            continue
        region = Region.ending_at(last, lambda node, x=x: node is not x and name_of(node) in _INSIDE)  # type: ignore[misc]
        if region is None or x not in region.leaves or not region.only_rounds(x):
            continue
        for centred, options in _candidates(region, x):
            if region.computes(normed, x, shape[-1], centred, **options):
                finding = Finding("norm", owner_of(region.nodes))
                options = {**options, "output_dtype": _dtype_used(last)}
                # PyTorch's own norms give contiguous results, and arithmetic keeps its input's order.
                keeps_order = not any(name_of(node) in ("layer_norm", "rms_norm") for node in region.nodes)
                fused = add_call(last, in_memory_order if keeps_order else normed, x, shape[-1], centred, **options)
                meta = meta_of(last)._replace(dtype=options["output_dtype"])
                put_in_place(last, fused, FUSED_NORM).meta.update(owner=finding.path, tensor=meta)
                return finding
    return None


def _dtype_used(result: Node) -> torch.dtype:
    """Under autocast, linear layers round their input at once."""
    dtypes = {meta_of(user).dtype if name_of(user) == "linear" else None for user in result.users}
    return (dtypes.pop() if len(dtypes) == 1 else None) or meta_of(result).dtype


def _candidates(region: Region, x: Node) -> Iterator[tuple[bool, dict[str, Any]]]:
    """Whether the mean is subtracted, and the other options."""
    shape = meta_of(x).shape
    vectors = [leaf for leaf in region.leaves if leaf is not x and shape_of(leaf) == shape[-1:]]
    gates = [leaf for leaf in region.leaves if leaf is not x and leaf not in vectors]
    if len(vectors) > 2 or len(gates) > 1 or any(shape_of(gate) != shape for gate in gates):
        return
    for eps, zero_centered in itertools.product(_epsilons(region, x), (False, True) if vectors else (False,)):
        shared = {"eps": eps, "zero_centered": zero_centered}
        for gate, gate_first in itertools.product(gates, (False, True)) if len(vectors) < 2 else ():
            yield False, {"weight": (*vectors, None)[0], "gate": gate, "gate_first": gate_first, **shared}
        if len(vectors) < 2 and not gates:
            yield False, {"weight": (*vectors, None)[0], **shared}
        for order in itertools.permutations(vectors) if eps is not None and not gates else ():
            yield True, {**dict(zip(("weight", "bias"), (*order, None, None))), **shared}


def _epsilons(region: Region, x: Node) -> list[float | None]:
    found: list[Any] = []
    for node in region.nodes:
        map_aggregate((node.args, node.kwargs), found.append)
        # Without an epsilon, PyTorch's RMS norm takes one that suits its input's dtype.
        if name_of(node) == "rms_norm" and (*node.args, *[None] * 4)[3] is None and node.kwargs.get("eps") is None:
            return [None] if meta_of(node.all_input_nodes[0]).dtype == meta_of(x).dtype else []
    return [*sorted({value for value in found if type(value) is float and value > 0}), 1e-5, 0.0]


def normed(x: Tensor, width: int, centred: bool, **options: Any) -> Tensor:
    return (layer_norm if centred else rms_norm)(x, (width,), **options)


def in_memory_order(x: Tensor, width: int, centred: bool, **options: Any) -> Tensor:
    """With the strides that the model's own arithmetic would give, since it may go on to `view` the result."""
    if x.is_contiguous():
        return normed(x, width, centred, **options)
    if x.stride(-1) != 1 or "gate" in options:
        return torch.empty_like(x, dtype=options["output_dtype"]).copy_(normed(x, width, centred, **options))
    order = [*sorted(range(x.dim() - 1), key=x.stride, reverse=True), x.dim() - 1]
    return normed(x.permute(order), width, centred, **options).permute([order.index(dim) for dim in range(x.dim())])
