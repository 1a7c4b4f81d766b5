"""Fused layers for transformers. `apex.nn.functional` has them as functions."""

from apex.nn import functional
from apex.nn.float8 import Float8Linear
from apex.nn.loss import LinearCrossEntropyLoss
from apex.nn.mlp import MLP, GatedMLP
from apex.nn.norm import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm
from apex.nn.rotary import RotaryEmbedding

__all__ = [
    "MLP",
    "AddLayerNorm",
    "AddRMSNorm",
    "Float8Linear",
    "GatedMLP",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "RotaryEmbedding",
    "functional",
]
