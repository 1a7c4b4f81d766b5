"""The dense layers, as modules, functions and autograd Functions. All follow autocast."""

from typing import Any

import torch
from torch import Tensor, nn

from apex._ops.dense import Stack, backward_from_context, dense_stack, forward_into_context, linear
from apex._runtime.autograd import GatedFunction


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """input·weightᵀ + bias."""
    return linear(input, weight, bias)


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    """input·weightᵀ."""
    return linear(input, weight, None)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    """gelu(input·weight1ᵀ + bias1)·weight2ᵀ + bias2, with the tanh form of GELU."""
    return dense_stack(input, Stack((weight1, weight2), (bias1, bias2), ("gelu", "none")))


class FusedDenseFunc(GatedFunction):
    """`apply` is `fused_dense_function`: input·weightᵀ + bias."""

    operation = staticmethod(fused_dense_function)

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return forward_into_context(ctx, input, Stack((weight,), (bias,), ("none",)))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return tuple(backward_from_context(ctx, grad_output))


class DenseNoBiasFunc(GatedFunction):
    """`apply` is `dense_no_bias_function`: input·weightᵀ."""

    operation = staticmethod(dense_no_bias_function)

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        return forward_into_context(ctx, input, Stack((weight,), (None,), ("none",)))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return tuple(backward_from_context(ctx, grad_output)[:2])


class FusedDenseGeluDenseFunc(GatedFunction):
    """`apply` is `fused_dense_gelu_dense_function`: a dense layer, a GELU and another."""

    operation = staticmethod(fused_dense_gelu_dense_function)

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
    ) -> Tensor:
        return forward_into_context(ctx, input, Stack((weight1, weight2), (bias1, bias2), ("gelu", "none")))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        dx, dweight1, dweight2, dbias1, dbias2 = backward_from_context(ctx, grad_output)
        return dx, dweight1, dbias1, dweight2, dbias2


class FusedDense(nn.Module):
    """`torch.nn.Linear`, with the same parameters and initialisation."""

    bias: nn.Parameter | None

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.register_parameter("bias", _bias(out_features, bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters again, as `nn.Linear` does."""
        _initialise(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class FusedDenseGeluDense(nn.Module):
    """A transformer's feed-forward block: Linear, the tanh form of GELU, Linear."""

    bias1: nn.Parameter | None
    bias2: nn.Parameter | None

    def __init__(self, in_features: int, intermediate_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.intermediate_features = intermediate_features
        self.weight1 = nn.Parameter(torch.empty(intermediate_features, in_features))
        self.register_parameter("bias1", _bias(intermediate_features, bias))
        self.weight2 = nn.Parameter(torch.empty(out_features, intermediate_features))
        self.register_parameter("bias2", _bias(out_features, bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters again, as `nn.Linear` does."""
        _initialise(self.weight1, self.bias1)
        _initialise(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_gelu_dense_function(input, self.weight1, self.bias1, self.weight2, self.bias2)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.intermediate_features}, {self.out_features}, bias={self.bias1 is not None}"


def _bias(features: int, present: bool) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(features)) if present else None


def _initialise(weight: Tensor, bias: Tensor | None) -> None:
    """Uniform in ±1/sqrt(fan-in), as `torch.nn.Linear` draws them."""
    bound = weight.shape[1] ** -0.5 if weight.shape[1] else 0.0
    nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        nn.init.uniform_(bias, -bound, bound)
