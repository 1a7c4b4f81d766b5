"""The modules that have a rule. Each takes a `Layer`, then the arguments of the module's forward."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from apex._runtime.torch_private.modules import forward_hooks, forward_pre_hooks, runs_as
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.sparsity._analysis import layer_rules as layers
from apex.contrib.sparsity._analysis import shape_rules as shapes
from apex.contrib.sparsity._analysis.flows import Flow, Unprovable, axes_in, tensor, unknown
from apex.contrib.sparsity._analysis.functions import Rule
from apex.contrib.sparsity._analysis.ledger import Axis, Ledger
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm


class Layer(NamedTuple):
    """A module, with the means to describe its tensors and to follow the calls that it makes."""

    module: Any
    ledger: Ledger
    describe: Callable[[Tensor], Flow]
    call: Callable[..., Any]

    def tensors(self, *names: str) -> list[Flow | None]:
        found = [getattr(self.module, name, None) for name in names]
        return [None if value is None else self.describe(value) for value in found]


def rule_for(module: nn.Module) -> Rule | None:
    """None unless `module` is known to compute exactly what a class with a rule does."""
    if has_hooks(module) or nn.utils.parametrize.is_parametrized(module):
        return None
    return next((_RULES[kind] for kind in type(module).__mro__ if kind in _RULES and runs_as(module, kind)), None)


def has_hooks(module: nn.Module) -> bool:
    """A hook may read or change any channel by its position."""
    return bool(forward_pre_hooks(module) or forward_hooks(module))


def _like(rule: Rule, *settings: str, tensors: tuple[str, ...] = ()) -> Rule:
    """The rule of a module that passes its input, these attributes and these tensors to a function."""

    def module_rule(layer: Layer, input: Any) -> Any:
        return rule(layer.ledger, input, *(getattr(layer.module, name) for name in settings), *layer.tensors(*tensors))

    return module_rule


def _convolution(spatial: int, layer: Layer, input: Any) -> Flow:
    weight, bias = layer.tensors("weight", "bias")
    return layers.convolution(spatial, layer.ledger, input, weight, bias, groups=layer.module.groups)


def _pool(spatial: int, layer: Layer, input: Any) -> Flow:
    options = {"return_indices": getattr(layer.module, "return_indices", False)}
    if hasattr(layer.module, "output_size"):
        return layers.adaptive_pool(spatial, layer.ledger, input, layer.module.output_size, **options)
    return layers.pool(spatial, layer.ledger, input, **options)


def _channel_norm(dim: int, rank: int | None, layer: Layer, input: Any) -> Flow:
    if rank is not None:
        tensor(input).learn_rank(rank)[0].is_assumed = False
    vectors = layer.tensors("weight", "bias", "running_mean", "running_var")
    return layers.per_channel(layer.ledger, input, dim, *vectors)


def _apex_batch_norm(layer: Layer, input: Any, z: Any = None) -> Any:
    return layers.elementwise(
        layer.ledger, _channel_norm(-1 if layer.module.channel_last else 1, None, layer, input), z
    )


def _attention(layer: Layer, query: Any, key: Any, value: Any, *masks: Any, **named: Any) -> tuple[Flow, Flow]:
    """The projections in read channels, and the projection out produces them. Nothing between them moves."""
    ledger, packed = layer.ledger, layer.module.in_proj_weight is not None
    weights = layer.tensors(*(f"{'in' if packed else letter}_proj_weight" for letter in "qkv"))
    out = layer._replace(module=layer.module.out_proj)
    if nn.utils.parametrize.is_parametrized(out.module):
        raise Unprovable
    inside = [layers.linear(ledger, x, weight) for x, weight in zip((query, key, value), weights)]
    rest = [inside, masks, named, layer.tensors("in_proj_bias", "bias_k", "bias_v")]
    ledger.pin(*axes_in(rest))
    heads = query.like([Axis(axis.size) for axis in query.axes])
    return layers.linear(ledger, heads, *out.tensors("weight", "bias")), unknown()


def _transformer_layer(layer: Layer, x: Any, *others: Any, **named: Any) -> Flow:
    """An encoder or decoder layer. Where its norms stand makes no difference to the channels."""
    module, call, ledger = layer.module, layer.call, layer.ledger
    branches = [call(module.self_attn, x, x, x)]
    if isinstance(module, nn.TransformerDecoderLayer):
        memory, others = (others[0], others[1:]) if others else (named.pop("memory", None), others)
        branches.append(call(module.multihead_attn, x, memory, memory))
    ledger.pin(*axes_in([others, named]))
    branches = [branch[0] if isinstance(branch, tuple) else branch for branch in branches]
    branches.append(call(module.linear2, call(module.dropout, call(module.activation, call(module.linear1, x)))))
    branches += [
        call(getattr(module, f"{kind}{n + 1}"), x) for kind in ("norm", "dropout") for n in range(len(branches))
    ]
    return tensor(layers.elementwise(ledger, tensor(x), *branches))


def _transformer_stack(layer: Layer, x: Any, *others: Any, **named: Any) -> Any:
    if any(rule_for(inner) is None for inner in layer.module.layers):
        raise Unprovable
    for inner in layer.module.layers:
        x = layer.call(inner, x, *others, **named)
    return x if layer.module.norm is None else layer.call(layer.module.norm, x)


def _transformer(layer: Layer, src: Any, tgt: Any, *masks: Any, **named: Any) -> Any:
    if rule_for(layer.module.encoder) is None or rule_for(layer.module.decoder) is None:
        raise Unprovable
    layer.ledger.pin(*axes_in([masks, named]))
    return layer.call(layer.module.decoder, tgt, layer.call(layer.module.encoder, src))


_UNCHANGED = """Identity ReLU ReLU6 LeakyReLU RReLU ELU SELU CELU GELU SiLU Mish Sigmoid Tanh Hardtanh Hardswish
    Hardsigmoid Hardshrink Softshrink Tanhshrink Softplus Softsign LogSigmoid Threshold Softmax Softmax2d LogSoftmax
    Softmin Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout"""
_AFFINE = ("weight", "bias")

_RULES: dict[type, Rule] = {
    **{getattr(nn, name): _like(layers.unchanged) for name in _UNCHANGED.split()},
    nn.Linear: _like(layers.linear, tensors=_AFFINE),
    nn.Embedding: _like(layers.embedding, tensors=("weight",)),
    nn.PReLU: _like(layers.prelu, tensors=("weight",)),
    nn.Flatten: _like(shapes.flatten, "start_dim", "end_dim"),
    nn.Upsample: _like(layers.interpolate),
    **dict.fromkeys(
        (nn.LayerNorm, nn.RMSNorm, FusedLayerNorm, FusedRMSNorm, FastLayerNorm),
        _like(layers.elementwise, tensors=_AFFINE),
    ),
    nn.BatchNorm1d: functools.partial(_channel_norm, 1, None),
    nn.BatchNorm2d: functools.partial(_channel_norm, 1, 4),
    nn.BatchNorm3d: functools.partial(_channel_norm, 1, 5),
    nn.SyncBatchNorm: functools.partial(_channel_norm, 1, None),
    SyncBatchNorm: _apex_batch_norm,
    nn.MultiheadAttention: _attention,
    nn.TransformerEncoderLayer: _transformer_layer,
    nn.TransformerDecoderLayer: _transformer_layer,
    nn.Transformer: _transformer,
    nn.TransformerEncoder: _transformer_stack,
    nn.TransformerDecoder: _transformer_stack,
}
for _n in (1, 2, 3):
    _RULES[getattr(nn, f"Conv{_n}d")] = functools.partial(_convolution, _n)
    _RULES[getattr(nn, f"InstanceNorm{_n}d")] = functools.partial(_channel_norm, -_n - 1, None)
    for _name in ("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"):
        _RULES[getattr(nn, f"{_name}{_n}d")] = functools.partial(_pool, _n)
    for _name in ("ZeroPad", "ConstantPad", "ReflectionPad", "ReplicationPad"):
        _RULES[getattr(nn, f"{_name}{_n}d")] = _like(layers.pad, "padding")
