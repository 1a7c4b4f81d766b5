"""Sorts a model's parameters into FusedMuon's groups. Shapes alone cannot tell an embedding from a hidden matrix."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor, nn

from apex.optimizers._options import Group

Kind = Literal["adamw", "matrix", "transposed", "stacked", "stacked, transposed"]

_OPTIONS: dict[Kind, Group] = {
    "matrix": {"stacked": False},
    "transposed": {"stacked": False, "transposed": True},
    "stacked": {"stacked": True},
    "stacked, transposed": {"stacked": True, "transposed": True},
    "adamw": {"use_muon": False},
}
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_LAYERS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_HEAD = re.compile(r"(\b|_)(head|classifier|score|seq_relationship|qa_outputs)$")
_ROUTER = re.compile("router|moe_?gate", re.IGNORECASE)
_NO_HIDDEN_MATRIX = re.compile(r"embed|(\b|_)pos|token|bias|norm|a_log", re.IGNORECASE)
_DENSE = re.compile("linear|dense|mlp|attn", re.IGNORECASE)  # classes with weights of their own, such as Apex's
_MOST_NAMED = 8


def muon_param_groups(
    model: nn.Module, *, kinds: Mapping[str, Kind] | None = None, **adamw_options: Any
) -> list[dict[str, Any]]:
    """The trainable parameters, as groups for `FusedMuon`. `adamw_options`, such as `lr`, go into AdamW's group.

    Embeddings, the head, routers and vectors get AdamW. Linear, attention and recurrent layers, convolutions and
    stacked experts get Muon. The head is what `get_output_embeddings` or `get_classifier` returns, or a layer with a
    head's name or the vocabulary's size, or else the last layer, but none in a list of blocks. `kinds` overrides all
    this, by patterns of names in which `*` stands for anything. A parameter that fits nothing is an error.

    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 9, bias=False))
    >>> [[name for name, _ in group["params"]] for group in muon_param_groups(model, lr=3e-4)]
    [['1.weight'], ['0.weight', '2.weight']]
    """
    named, kinds = dict(model.named_parameters(remove_duplicate=False)), dict(kinds or {})
    for pattern, kind in kinds.items():
        if kind not in _OPTIONS:
            raise ValueError(f"the kind of {pattern!r} is {kind!r}, but it must be one of {list(_OPTIONS)}.")
        if not fnmatch.filter(named, pattern):
            raise ValueError(f"kinds has {pattern!r}, but no parameter has such a name.")
    chosen = {named[name]: kind for pattern, kind in kinds.items() for name in fnmatch.filter(named, pattern)}
    ends = {p for module in (*_heads(model), *_embeddings(model)) for p in module.parameters()}
    members: dict[Kind, list[tuple[str, Tensor]]] = {kind: [] for kind in _OPTIONS}
    modules, unknown = dict(model.named_modules(remove_duplicate=False)), []
    for name, p in model.named_parameters():
        if not p.requires_grad:
            continue
        if found := chosen.get(p) or ("adamw" if p in ends else _kind_of(modules, name, p)):
            members[found].append((name, p))
        else:
            unknown.append(f"{name!r}, of shape {tuple(p.shape)}")
    if unknown:
        raise ValueError(
            f"{len(unknown)} parameters are of no known kind: {'; '.join(unknown[:_MOST_NAMED])}. "
            f"Give them one in kinds={{pattern: kind}}, out of {list(_OPTIONS)}."
        )
    groups = {kind: {"params": params, **_OPTIONS[kind]} for kind, params in members.items() if params}
    groups.get("adamw", {}).update(adamw_options)
    return list(groups.values())


def _embeddings(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag))]


def _heads(model: nn.Module) -> list[nn.Module]:
    getters = [getattr(m, name, None) for m in model.modules() for name in ("get_output_embeddings", "get_classifier")]
    told = [getter() for getter in filter(callable, getters)]
    heads = [head for its in told for head in (its if isinstance(its, tuple) else [its]) if isinstance(head, nn.Module)]
    in_blocks = {inner for module in model.modules() if isinstance(module, nn.ModuleList) for inner in module.modules()}
    kinds = _LAYERS + _TRANSPOSED_LAYERS
    layers = {path: module for path, module in model.named_modules() if path and isinstance(module, kinds)}
    vocabulary = max((table.num_embeddings for table in _embeddings(model)), default=-1)
    heads += [
        layer
        for path, layer in layers.items()
        if layer not in in_blocks and (_HEAD.search(path) or getattr(layer, "out_features", None) == vocabulary)
    ]
    return heads or [layer for layer in list(layers.values())[-1:] if layer not in in_blocks]


def _kind_of(modules: dict[str, nn.Module], name: str, p: Tensor) -> Kind | None:
    path, _, own_name = name.rpartition(".")
    path = path.partition(".parametrizations.")[0]
    module = modules[path]
    is_layer = isinstance(module, _LAYERS + _TRANSPOSED_LAYERS)
    if own_name == "_flat_param" or (is_layer and own_name == "weight" and p.dim() < 2):
        raise ValueError(f"parameter {name!r} has been flattened, as the first FSDP does. Use fully_shard for Muon.")
    if sum(size > 1 for size in p.shape) < 2 or _ROUTER.search(f"{path.rpartition('.')[2]} {type(module).__name__}"):
        return "adamw"
    if isinstance(module, _TRANSPOSED_LAYERS) or type(module).__name__ == "Conv1D":  # that of transformers
        return "transposed"
    if is_layer or isinstance(module, (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)):
        return "matrix"
    if _NO_HIDDEN_MATRIX.search(f"{name} {type(module).__name__}"):
        return "adamw"
    if p.dim() == 3 and "expert" in f"{name} {type(module).__name__}".lower():
        return _kind_of_experts(module)
    return "matrix" if p.dim() == 2 and "weight" in own_name and _DENSE.search(type(module).__name__) else None


def _kind_of_experts(module: Any) -> Kind | None:
    """Libraries store them either way round. A joined gate and up projection has twice the down one's inputs."""
    if isinstance(is_transposed := getattr(module, "is_transposed", None), bool):
        return "stacked, transposed" if is_transposed else "stacked"
    shapes = {tuple(p.shape[1:]) for name, p in module.named_parameters(recurse=False) if "down" not in name}
    downs = [p.shape[1:] for name, p in module.named_parameters(recurse=False) if "down" in name and p.dim() == 3]
    for rows, columns in downs:
        if (2 * columns, rows) in shapes:
            return "stacked"
        if (columns, 2 * rows) in shapes:
            return "stacked, transposed"
    return None
