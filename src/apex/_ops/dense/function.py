"""The ways to call the dense stack."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.dense.operation import DENSE_LAYER, DenseStack, stack_of_depth
from apex._ops.dense.padding import Padding, padded, padding_for
from apex._ops.dense.passes import stack_backward, stack_forward, stack_inference
from apex._ops.dense.stack import Activation, Stack, stack_of
from apex._ops.dense.twin import dense_stack_torch, stack_gradients_torch
from apex._runtime.autograd import fresh, use_backward_kernel
from apex._runtime.gate import PLAIN_TYPES, backend, use_kernel
from apex._runtime.operands import follow_autocast, operand_dtype
from apex._runtime.operation import Path, Route
from apex._runtime.precision import autocast_dtype
from apex._runtime.signatures import remembered
from apex._runtime.torch_private import is_plain_eager, is_plainly_compiled


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One layer without an activation, where PyTorch's operator already leaves nothing to fuse."""
    Stack((weight,), (bias,), ("none",)).check(x)
    return F.linear(x, weight, bias)


def dense_stack(x: Tensor, stack: Stack) -> Tensor:
    """The differentiable output for `x`, which may have any leading dimensions. Follows autocast."""
    parameters = [*stack.weights, *stack.biases]
    if not is_plain_eager():
        stack.check(x)
        return _layer_by_layer(x, stack) if is_plainly_compiled() else dense_stack_torch(x, stack)
    autocast = autocast_dtype(x)
    if (fused := _fused_for(stack.activations, autocast, backend(), x, *parameters)) is None:
        return dense_stack_torch(x, stack)
    rows, (operation, route, padding) = as_rows(x), fused
    if autocast is not None:
        rows, parameters = follow_autocast(rows), [None if p is None else follow_autocast(p) for p in parameters]
    if padding is not None:
        rows, parameters = padded(rows, parameters, padding)
    if torch.is_grad_enabled():
        y = operation.outputs((rows, *parameters), route)[0]
    else:
        y = stack_inference(rows, stack_of(parameters, stack.activations))
    if padding is not None and padding[-1]:
        y = F.pad(y, (0, -padding[-1]))
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def forward_into_context(ctx: Any, x: Tensor, stack: Stack) -> Tensor:
    """The body of any Function's `forward`, with a `ctx` that may belong to a caller's own Function."""
    stack.check(x)
    # Saved as they came: a second derivative cannot flow through a cast or a reshape made in here.
    arguments = [x, *stack.weights, *stack.biases]
    cast = stack_of([None if p is None else follow_autocast(p) for p in arguments[1:]], stack.activations)
    y, hidden, kept = stack_forward(follow_autocast(as_rows(x)), cast, is_fused(x, stack))
    ctx.activations, ctx.product_dtype = stack.activations, y.dtype
    ctx.save_for_backward(*arguments, *hidden, *kept)
    # Detached, because a view could not be changed in place.
    return fresh(y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1]).detach())


def backward_from_context(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """The body of its `backward`: the gradients of x, of all weights and of all biases."""
    saved, count = ctx.saved_tensors, 1 + 2 * len(ctx.activations)
    x, *parameters = [None if tensor is None else tensor.to(ctx.product_dtype) for tensor in saved[:count]]
    assert x is not None
    # All are computed, because `needs_input_grad` follows the argument order of a Function that we cannot see.
    wanted = [tensor is not None for tensor in saved[:count]]
    dx, *others = backward_from_saved(as_rows(dy), [as_rows(x), *parameters, *saved[count:]], ctx.activations, wanted)
    return [None if dx is None else dx.reshape(x.shape), *others]


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def backward_from_saved(
    dy: Tensor, saved: Sequence[Any], activations: tuple[Activation, ...], wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """`stack_backward` on the path that suits these tensors."""
    tensors = saved[: 1 + 2 * len(activations)]
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return stack_gradients_torch(dy, tensors, activations)
    fused = use_backward_kernel(dy) and is_fused(saved[0], stack_of(tensors[1:], activations))
    return stack_backward(dy, saved, activations, wanted, fused)


def _layer_by_layer(x: Tensor, stack: Stack) -> Tensor:
    """For torch.compile."""
    for weight, bias, activation in zip(stack.weights, stack.biases, stack.activations):
        route = DENSE_LAYER.route((x, weight, bias, activation))
        if route.path is Path.OPERATOR:
            cast = tuple([None if tensor is None else follow_autocast(tensor) for tensor in (as_rows(x), weight, bias)])
            x = DENSE_LAYER.outputs(cast, route)[0].view(*x.shape[:-1], weight.shape[0])
        else:
            x = DENSE_LAYER.twin(x, weight, bias, activation)
    return x


@remembered
def _fused_for(
    activations: tuple[Activation, ...], autocast: torch.dtype | None, _backend: str, x: Tensor, *parameters: Any
) -> tuple[DenseStack, Route, Padding | None] | None:
    """Checks the arguments. None if they take the twin."""
    operation, stack = stack_of_depth(len(activations)), stack_of(parameters, activations)
    route = operation.route((x, *parameters, *activations))
    if route.path is not Path.KERNEL:
        return None
    return operation, route, padding_for(x.numel() // x.shape[-1], stack, operand_dtype(x, autocast))


def is_fused(x: Tensor, stack: Stack) -> bool:
    if not is_plain_eager() or type(x) not in PLAIN_TYPES or x.is_nested or x.layout != torch.strided:
        return False
    return all(t.numel() for t in (x, *stack.weights)) and use_kernel(x, *stack.weights, *stack.biases)
