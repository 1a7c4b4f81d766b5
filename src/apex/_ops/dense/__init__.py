"""The dense engine: a stack of linear layers, each with an optional bias and an activation."""

from apex._ops.dense.by_hand import backward_by_hand, forward_by_hand
from apex._ops.dense.function import backward_from_context, dense_stack, forward_into_context, linear
from apex._ops.dense.stack import Activation, Stack

__all__ = [
    "Activation",
    "Stack",
    "backward_by_hand",
    "backward_from_context",
    "dense_stack",
    "forward_by_hand",
    "forward_into_context",
    "linear",
]
