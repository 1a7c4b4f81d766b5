"""The layers of `apex.nn` as functions."""

from apex.nn.float8 import float8_linear
from apex.nn.loss import linear_cross_entropy, linear_log_probs
from apex.nn.mlp import gated_mlp, joined_gated_mlp, mlp
from apex.nn.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from apex.nn.rotary import rotary_embedding

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "float8_linear",
    "gated_mlp",
    "joined_gated_mlp",
    "layer_norm",
    "linear_cross_entropy",
    "linear_log_probs",
    "mlp",
    "rms_norm",
    "rotary_embedding",
]
