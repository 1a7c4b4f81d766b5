"""The layers of `apex.nn` as functions."""

from apex.nn.loss import linear_cross_entropy, linear_log_probs

__all__ = ["linear_cross_entropy", "linear_log_probs"]
