"""The stack's two passes over 2-D tensors of one dtype, without autograd. The products are cuBLAS's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.dense.stack import Activation, Stack
from apex._ops.dense.twin import ActivationBackwardTorch, activate
from apex._ops.weight_gradient import weight_gradient
from apex._runtime.precision import HALF_DTYPES, autocast_off
from apex._runtime.torch_private.operators import linear_with_epilogue


def stack_forward(x: Tensor, stack: Stack, fused: bool) -> tuple[Tensor, list[Tensor], list[Tensor | None]]:
    """The output, and for backward: the inputs of all layers but the first, and what each activation keeps.

    ReLU and sigmoid need their output, which is kept here only if no next layer has it as its input.
    """
    outputs: list[Tensor] = []
    kept: list[Tensor | None] = []
    for weight, bias, activation in zip(stack.weights, stack.biases, stack.activations):
        if activation == "gelu":  # PyTorch cannot ask the epilogue for its input, which backward needs
            before = F.linear(x, weight, bias)
            x = activate(before, activation)
            kept.append(before)
        else:
            x = _layer(x, weight, bias, activation, fused)
            kept.append(x if activation != "none" and len(outputs) == len(stack.weights) - 1 else None)
        outputs.append(x)
    return x, outputs[:-1], kept


def stack_inference(x: Tensor, stack: Stack) -> Tensor:
    for weight, bias, activation in zip(stack.weights, stack.biases, stack.activations):
        x = _layer(x, weight, bias, activation, True)
    return x


def stack_backward(
    dy: Tensor, saved: Sequence[Any], activations: tuple[Activation, ...], wanted: Sequence[bool], fused: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of x, of all weights and of all biases. `wanted` has a flag for each, in that order.

    `saved` is those tensors, the inputs of the later layers, and what the activations kept.
    """
    layers, function = len(activations), _replayed_backward() if fused else _backward
    with autocast_off(dy):
        return function(
            fused, activations, tuple(wanted), dy, saved[0], *saved[1 + 2 * layers :], *saved[1 : 1 + layers]
        )


@functools.cache
def _replayed_backward() -> Any:
    from apex._runtime.replay import replayed

    return replayed(_backward)


def _backward(
    fused: bool, activations: tuple[Activation, ...], wanted: tuple[bool, ...], dy: Tensor, *saved: Any
) -> tuple[Tensor | None, ...]:
    layers = len(activations)
    inputs, kept, weights = saved[:layers], saved[layers:-layers], saved[-layers:]
    steps: Any
    if fused:
        import apex._kernels.elementwise.activation_backward as kernels

        steps = kernels.ActivationBackward(dy, tuple([weight.shape[0] for weight in weights]))
    else:
        steps = ActivationBackwardTorch(layers)
    wants_weight, wants_bias = wanted[1 : 1 + layers], wanted[1 + layers :]
    gradients: list[Tensor | None] = [None] * (1 + layers)
    for layer in range(layers - 1, -1, -1):
        activation = activations[layer]
        needed = inputs[layer + 1] if kept[layer] is None and activation != "none" else kept[layer]
        dy = steps.through(layer, dy, needed, activation, wants_bias[layer])
        if wants_weight[layer]:
            gradients[1 + layer] = weight_gradient(inputs[layer], dy)
        if not (wanted[0] or any(wants_weight[:layer]) or any(wants_bias[:layer])):
            break
        dy = torch.mm(dy, weights[layer])
    if wanted[0]:
        gradients[0] = dy
    return *gradients, *[found if wants else None for found, wants in zip(steps.bias_gradients(), wants_bias)]


def has_epilogue(x: Tensor, activation: Activation) -> bool:
    """cuBLAS's GELU is accurate enough only for 16 bits, and the CPU's is not the tanh form."""
    return activation == "relu" or (activation == "gelu" and x.is_cuda and x.dtype in HALF_DTYPES)


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, fused: bool) -> Tensor:
    if fused and bias is not None and has_epilogue(x, activation):
        return linear_with_epilogue(x, weight, bias, gelu=activation == "gelu")
    return activate(F.linear(x, weight, bias), activation)
