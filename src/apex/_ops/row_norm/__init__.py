"""The row-norm engine: layer norm and RMS norm over trailing dimensions, behind every class and function for them."""

from apex._ops.row_norm.function import (
    RowNormFunction,
    backward_from_context,
    norm_in_function,
    row_norm,
    row_norm_backward,
    row_norm_forward,
)
from apex._ops.row_norm.scriptable import row_norm_scriptable
from apex._ops.row_norm.settings import Output, Settings, as_shape, settle

__all__ = [
    "Output",
    "RowNormFunction",
    "Settings",
    "as_shape",
    "backward_from_context",
    "norm_in_function",
    "row_norm",
    "row_norm_backward",
    "row_norm_forward",
    "row_norm_scriptable",
    "settle",
]
