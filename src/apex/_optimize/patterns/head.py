"""The linear layer that gives a language model's logits. It gives lazy ones instead, which a loss need not compute."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.fx import Graph

from apex._optimize.layers import shape_of_linear
from apex._optimize.logits import lazy_logits
from apex._optimize.patterns.graph import Finding, add_call, nodes_named, put_in_place
from apex._optimize.patterns.linear import linear_at

_MOST_PADDING = 128  # rows that a head may have beyond the vocabulary


def find_heads(model: nn.Module) -> set[nn.Module]:
    """The layers that a model names as its output embeddings, or whose matrix has a row for each of its tokens.

    This only says where to look. A wrong guess gives lazy results that are computed when they are first read.
    """
    modules = list(model.modules())
    tables = [module.num_embeddings for module in modules if isinstance(module, nn.Embedding)]
    inside_blocks = {inner for module in modules if is_stack(module) for inner in module.modules()}
    layers = [m for m in modules if _rows_of(m) and m not in inside_blocks]
    found = {layer for layer in layers if _rows_of(layer) == max(tables, default=0)}
    found.update(last for last in layers[-1:] if any(0 <= _rows_of(last) - rows < _MOST_PADDING for rows in tables))
    for module in modules:
        with contextlib.suppress(NotImplementedError):
            named = module.get_output_embeddings() if hasattr(type(module), "get_output_embeddings") else None  # type: ignore[operator]
            found.update([named] if isinstance(named, nn.Module) and not isinstance(named, nn.Embedding) else ())
    return found


def is_stack(module: nn.Module) -> bool:
    """Whether it is a list of blocks, rather than of single layers."""
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
    return is_list and all(len(list(child.children())) > 1 for child in module.children()) and len(module) > 0  # type: ignore[arg-type]


def _rows_of(module: nn.Module) -> int:
    return (shape_of_linear(module) or (0,))[0]


def defer_logits(graph: Graph) -> Iterator[Finding]:
    *_, report = graph.find_nodes(op="placeholder")
    (result,) = graph.find_nodes(op="output")[0].args
    for node in nodes_named(graph, ("linear",)):
        if node is result and (linear := linear_at(node)):
            weight = add_call(node, torch.t, linear.weight) if linear.transposed else linear.weight
            put_in_place(node, add_call(node, lazy_logits, linear.input, weight, linear.bias, report))
            yield Finding("head", "")
            return
    yield Finding("head", "", "it is more than a linear layer")
