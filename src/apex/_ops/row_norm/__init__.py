"""The row-norm engine: layer norm and RMS norm over trailing dimensions, behind every class and function for them."""

from apex._ops.row_norm.add import add_row_norm
from apex._ops.row_norm.dropout import check_dropout
from apex._ops.row_norm.dtypes import Output, check_output
from apex._ops.row_norm.function import (
    RowNormFunction,
    backward_from_context,
    norm_in_function,
    row_norm,
    row_norm_backward,
    row_norm_forward,
)
from apex._ops.row_norm.gated import check_group_size, gated_row_norm
from apex._ops.row_norm.scriptable import row_norm_scriptable
from apex._ops.row_norm.settings import Settings, as_shape, settle

__all__ = [
    "Output",
    "RowNormFunction",
    "Settings",
    "add_row_norm",
    "as_shape",
    "backward_from_context",
    "check_dropout",
    "check_group_size",
    "check_output",
    "gated_row_norm",
    "norm_in_function",
    "row_norm",
    "row_norm_backward",
    "row_norm_forward",
    "row_norm_scriptable",
    "settle",
]
