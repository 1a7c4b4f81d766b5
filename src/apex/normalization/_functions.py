"""The norms as autograd Functions. Their `apply` ignores autocast.

Callers inspect these `forward` signatures, so each is spelled out.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex._ops.row_norm import RowNormFunction, backward_from_context, norm_in_function

Shape = int | Sequence[int]


class FusedLayerNormFunction(RowNormFunction):
    """Layer norm without parameters."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return norm_in_function(ctx, input, None, None, normalized_shape, eps, True, "input", memory_efficient)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return backward_from_context(ctx, grad_output)[0], None, None, None


class FusedLayerNormAffineFunction(RowNormFunction):
    """Layer norm, in the dtype of `input`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return norm_in_function(ctx, input, weight, bias, normalized_shape, eps, True, "input", memory_efficient)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return *backward_from_context(ctx, grad_output), None, None, None


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    """Layer norm, in the dtype of `weight`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return norm_in_function(ctx, input, weight, bias, normalized_shape, eps, True, "weight", memory_efficient)


class FusedRMSNormFunction(RowNormFunction):
    """RMS norm without a weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return norm_in_function(ctx, input, None, None, normalized_shape, eps, False, "input", memory_efficient)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return backward_from_context(ctx, grad_output)[0], None, None, None


class FusedRMSNormAffineFunction(RowNormFunction):
    """RMS norm, in the dtype of `input`; float32 input follows a 16-bit weight."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return norm_in_function(ctx, input, weight, None, normalized_shape, eps, False, "half weight", memory_efficient)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return *backward_from_context(ctx, grad_output)[:2], None, None, None


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    """RMS norm, in the dtype of `weight`."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return norm_in_function(ctx, input, weight, None, normalized_shape, eps, False, "weight", memory_efficient)
