"""The passes of `apex.fused_dense`, one at a time and without autograd."""

from torch import Tensor

from apex._ops.dense import Stack, backward_by_hand, forward_by_hand

__all__ = ["linear_bias_backward", "linear_bias_forward", "linear_gelu_linear_backward", "linear_gelu_linear_forward"]


def linear_bias_forward(input: Tensor, weight: Tensor, bias: Tensor | None, /) -> Tensor:
    """input·weightᵀ + bias."""
    return forward_by_hand(input, Stack((weight,), (bias,), ("none",)))[0]


def linear_bias_backward(input: Tensor, weight: Tensor, dy: Tensor, /) -> list[Tensor]:
    """dx, dweight and dbias."""
    return backward_by_hand(dy, input, Stack((weight,), (None,), ("none",)), (), (None,))


def linear_gelu_linear_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None, /
) -> list[Tensor]:
    """The GELU's output, the block's output, and the GELU's input."""
    y, hidden, before_gelu = forward_by_hand(input, Stack((weight1, weight2), (bias1, bias2), ("gelu", "none")))
    return [hidden, y, before_gelu]


def linear_gelu_linear_backward(
    input: Tensor, before_gelu: Tensor, hidden: Tensor, weight1: Tensor, weight2: Tensor, dy: Tensor, /
) -> list[Tensor]:
    """dx, dweight1, dbias1, dweight2 and dbias2."""
    stack = Stack((weight1, weight2), (None, None), ("gelu", "none"))
    dx, dweight1, dweight2, dbias1, dbias2 = backward_by_hand(dy, input, stack, (hidden,), (before_gelu, None))
    return [dx, dweight1, dbias1, dweight2, dbias2]
