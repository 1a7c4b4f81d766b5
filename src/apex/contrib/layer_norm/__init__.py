"""Layer norm over the last dimension, with its output in the dtype of the weight."""

from apex.contrib.layer_norm.layer_norm import FastLayerNorm

__all__ = ["FastLayerNorm"]
