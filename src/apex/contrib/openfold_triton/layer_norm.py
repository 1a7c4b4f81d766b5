"""Layer norm with OpenFold's order of arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex._ops.row_norm import RowNormFunction, backward_from_context, norm_in_function


class LayerNormSmallShapeOptImpl(RowNormFunction):
    """Affine layer norm, contiguous and in the dtype of `inputs`. Ignores autocast."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, normalized_shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float = 1e-5
    ) -> Tensor:
        return norm_in_function(ctx, inputs, weight, bias, normalized_shape, eps, True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        dx, dweight, dbias = backward_from_context(ctx, grad_output)
        return dx, None, dweight, dbias, None
