"""The dense stack in PyTorch operators."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.dense.stack import Activation, Stack, stack_of
from apex._runtime.autograd import gradients_through
from apex._runtime.precision import autocast_off


def dense_stack_torch(x: Tensor, stack: Stack) -> Tensor:
    """Differentiable to any order, and traceable."""
    for weight, bias, activation in zip(stack.weights, stack.biases, stack.activations):
        x = activate(F.linear(x, weight, bias), activation)
    return x


def stack_gradients_torch(dy: Tensor, tensors: Sequence[Any], activations: tuple[Activation, ...]) -> Any:
    """The differentiable gradients of `tensors`: x, all weights and all biases."""
    with autocast_off(dy):
        return gradients_through(lambda x, *others: dense_stack_torch(x, stack_of(others, activations)), tensors, dy)


def activate(z: Tensor, activation: Activation) -> Tensor:
    if activation == "gelu":
        return F.gelu(z, approximate="tanh").to(z.dtype)  # amp's O1 widens it on the CPU
    return z.relu() if activation == "relu" else z.sigmoid() if activation == "sigmoid" else z


class ActivationBackwardTorch:
    """The twin of `apex._kernels.elementwise.activation_backward.ActivationBackward`."""

    def __init__(self, layers: int) -> None:
        self._sums: list[Tensor | None] = [None] * layers

    def through(self, layer: int, dy: Tensor, kept: Tensor | None, activation: str, bias: bool) -> Tensor:
        if activation == "relu":
            dy = torch.ops.aten.threshold_backward(dy, kept, 0)
        elif activation == "sigmoid":
            dy = torch.ops.aten.sigmoid_backward(dy, kept)
        elif activation == "gelu":
            dy = torch.ops.aten.gelu_backward(dy, kept, approximate="tanh")
        if bias:
            self._sums[layer] = dy.sum(0)
        return dy

    def bias_gradients(self) -> tuple[Tensor | None, ...]:
        return tuple(self._sums)
