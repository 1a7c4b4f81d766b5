"""The two passes for callers who keep the tensors between them themselves. No autograd, and no autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.dense.function import as_rows, backward_from_saved, is_fused
from apex._ops.dense.passes import stack_forward
from apex._ops.dense.stack import Stack
from apex._runtime.operands import check_alike
from apex._runtime.precision import autocast_off


def forward_by_hand(x: Tensor, stack: Stack) -> list[Tensor]:
    """The output, the inputs of all layers but the first, then what the activations keep."""
    with torch.no_grad(), autocast_off(x):
        stack.check(x)
        y, hidden, kept = stack_forward(as_rows(x), stack, is_fused(x, stack))
        # Detached, since a caller's Function may not return a view that is then changed in place.
        return [t.view(*x.shape[:-1], t.shape[1]).detach() for t in (y, *hidden, *kept) if t is not None]


def backward_by_hand(
    dy: Tensor, x: Tensor, stack: Stack, hidden: Sequence[Tensor], kept: Sequence[Tensor | None]
) -> list[Tensor]:
    """The gradients of x, of all weights and of all biases, whether or not `stack` holds any."""
    with torch.no_grad(), autocast_off(x):
        stack.check(x)
        for name, tensors, weights in (
            ("the output's gradient", [dy], stack.weights[-1:]),
            ("the hidden activation", hidden, stack.weights),
            ("the activation's input", kept, stack.weights),
        ):
            for tensor, weight in zip(tensors, weights):
                if tensor is not None:
                    _check_output(name, tensor, x, weight)
        between = [None if tensor is None else as_rows(tensor) for tensor in (*hidden, *kept)]
        saved = [as_rows(x), *stack.weights, *stack.biases, *between]
        found: Any = backward_from_saved(as_rows(dy), saved, stack.activations, [True] * (1 + 2 * len(stack.weights)))
        return [found[0].view(x.shape), *found[1:]]


def _check_output(name: str, tensor: Tensor, x: Tensor, weight: Tensor) -> None:
    shape = (*x.shape[:-1], weight.shape[0])
    if tensor.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but this input and weight give {shape}.")
    check_alike(name, tensor, x)
