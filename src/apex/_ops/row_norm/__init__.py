"""The row-norm engine: layer norm and RMS norm over trailing dimensions, behind every class and function for them."""

from apex._ops.row_norm.function import (
    backward_from_context,
    forward_into_context,
    row_norm,
    row_norm_backward,
    row_norm_forward,
)
from apex._ops.row_norm.settings import Output, Settings, settle

__all__ = [
    "Output",
    "Settings",
    "backward_from_context",
    "forward_into_context",
    "row_norm",
    "row_norm_backward",
    "row_norm_forward",
    "settle",
]
