"""Fused layers for transformers. `apex.nn.functional` has them as functions."""

from apex.nn import functional
from apex.nn.loss import LinearCrossEntropyLoss
from apex.nn.mlp import MLP, GatedMLP
from apex.nn.rotary import RotaryEmbedding
from apex.nn.norm import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm

__all__ = ["MLP", "GatedMLP", "LinearCrossEntropyLoss", "functional"]
__all__ = ["LinearCrossEntropyLoss", "RotaryEmbedding", "functional"]
__all__ = ["AddLayerNorm", "AddRMSNorm", "LayerNorm", "LinearCrossEntropyLoss", "RMSNorm", "functional"]
