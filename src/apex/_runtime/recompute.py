"""Checkpointing that also works under transforms, and for derivatives of any order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._runtime.autograd import gradients_through
from apex._runtime.torch_private.checked import is_forward_mode


def recomputed(function: Callable[..., tuple[Any, ...]], count: int, *tensors: Tensor | None) -> tuple[Any, ...]:
    """`function(*tensors)`, of which backward keeps only the arguments. The first `count` get gradients."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing() or is_forward_mode():
        return function(*tensors)
    return _Recomputed.apply(function, count, *tensors)


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(function: Any, count: int, *tensors: Any) -> Any:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.function, ctx.count = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        function, tensors, start, end = ctx.function, ctx.saved_tensors, len(grads), len(grads) + ctx.count

        def gradients(*given: Any) -> tuple[Any, ...]:
            return gradients_through(lambda *inputs: function(*inputs, *given[end:]), given[start:end], given[:start])

        return None, None, *recomputed(gradients, end, *grads, *tensors), *[None] * (len(tensors) - ctx.count)
