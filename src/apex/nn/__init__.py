"""Fused layers for transformers. `apex.nn.functional` has them as functions."""

from apex.nn import functional
from apex.nn.loss import LinearCrossEntropyLoss
from apex.nn.mlp import MLP, GatedMLP
from apex.nn.rotary import RotaryEmbedding

__all__ = ["MLP", "GatedMLP", "LinearCrossEntropyLoss", "functional"]
__all__ = ["LinearCrossEntropyLoss", "RotaryEmbedding", "functional"]
