"""Runs the example of an operation, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._runtime.operation import Operation


def with_leaves(operation: Operation, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """The arguments with a new leaf for each differentiable tensor, and those leaves."""
    count = operation.differentiable
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in arguments[:count]]
    return (*leaves, *arguments[count:]), [leaf for leaf in leaves if leaf is not None]


def suits_kernels(operation: Operation, arguments: tuple[Any, ...]) -> bool:
    return operation.suits_kernels(*arguments[: operation.tensors], *operation.check(*arguments))


def outputs_of(operation: Operation, arguments: tuple[Any, ...]) -> list[Tensor]:
    """The differentiable ones, on the path that the gate chooses."""
    return [output for output in operation.outputs(arguments)[: operation.flowing] if output is not None]


def outputs_of_twin(operation: Operation, arguments: tuple[Any, ...]) -> list[Tensor]:
    found = operation.twin(*arguments[: operation.tensors], *operation.check(*arguments))
    return [output for output in found[: operation.flowing] if output is not None] if operation.shown > 1 else [found]


def beside_twin(operation: Operation, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Pairs of outputs and of gradients: from float32 on `device`, and from the twin in float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)  # its own, since checks run side by side
    example = operation.example(torch.randn(6, 96, generator=generator, dtype=torch.float32).to(device))
    arguments, leaves = with_leaves(operation, example)
    exact_arguments, exact_leaves = with_leaves(operation, [_exact(argument) for argument in example])
    got, wanted = outputs_of(operation, arguments), outputs_of_twin(operation, exact_arguments)
    grads = [torch.randn(output.shape, generator=generator).to(output) for output in got]
    got += torch.autograd.grad(got, leaves, grads)
    wanted += torch.autograd.grad(wanted, exact_leaves, [grad.to(output) for grad, output in zip(grads, wanted)])
    return list(zip(got, wanted, strict=True))


def _exact(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.to("cpu", torch.float64 if argument.is_floating_point() else argument.dtype, copy=True)
