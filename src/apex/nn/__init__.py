"""Fused layers for transformers. `apex.nn.functional` has them as functions."""

from apex.nn import functional
from apex.nn.loss import LinearCrossEntropyLoss

__all__ = ["LinearCrossEntropyLoss", "functional"]
