"""The passes of `apex.mlp`, one at a time and without autograd. Codes and `inputs` are those of `mlp_function`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops.dense import backward_by_hand, forward_by_hand
from apex._runtime.precision import autocast_off
from apex.mlp._codes import coded_stack

__all__ = ["backward", "forward"]


def forward(bias: int, activation: int, inputs: Sequence[Tensor], /) -> list[Tensor]:
    """The output, and those of the other layers in one vector."""
    stack = coded_stack(bias, activation, inputs[1:])
    y, *hidden = forward_by_hand(inputs[0], stack)[: len(stack.weights)]
    with autocast_off(y):
        return [y, torch.cat([h.flatten() for h in hidden]) if hidden else y.new_empty(0)]


def backward(
    bias: int, activation: int, dy: Tensor, outputs: Sequence[Tensor], inputs: Sequence[Tensor], /
) -> list[Tensor]:
    """The gradient of each of `inputs`, from the `outputs` of `forward`."""
    x, (y, joined), stack = inputs[0], outputs, coded_stack(bias, activation, inputs[1:])
    shapes = [torch.Size((*x.shape[:-1], len(weight))) for weight in stack.weights[:-1]]
    sizes = [shape.numel() for shape in shapes]
    if joined.shape != (sum(sizes),):
        raise RuntimeError("outputs is not what forward returned for these inputs.")
    hidden = [part.view(shape) for part, shape in zip(joined.split(sizes), shapes)]
    return backward_by_hand(dy, x, stack, hidden, [*[None] * len(hidden), y if activation else None])[: len(inputs)]
