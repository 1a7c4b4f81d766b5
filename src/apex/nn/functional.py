"""The layers of `apex.nn` as functions."""

from apex.nn.loss import linear_cross_entropy, linear_log_probs
from apex.nn.mlp import gated_mlp, joined_gated_mlp, mlp
from apex.nn.rotary import rotary_embedding

__all__ = ["gated_mlp", "joined_gated_mlp", "linear_cross_entropy", "linear_log_probs", "mlp"]
__all__ = ["linear_cross_entropy", "linear_log_probs", "rotary_embedding"]
