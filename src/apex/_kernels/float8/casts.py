"""The casts, under the names of their twins."""

from apex._kernels.float8.by_row import cast_by_row
from apex._kernels.float8.by_tensor import cast_by_tensor
from apex._kernels.float8.hidden import cast_before_hidden, cast_hidden

__all__ = ["cast_before_hidden", "cast_by_row", "cast_by_tensor", "cast_hidden"]
