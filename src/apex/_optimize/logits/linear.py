"""The autograd node of lazy logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._runtime.precision import autocast_off


class Linear(torch.autograd.Function):
    """Gives what `make` returns the backward of `F.linear`. After a fused loss it gets no gradient."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        for_input, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(input if for_weight else None, weight if for_input else None)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        input, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        with autocast_off(grad):
            return (
                None if weight is None else (rows @ weight.to(grad.dtype)).view(*grad.shape[:-1], weight.shape[1]),
                None if input is None else rows.t() @ input.reshape(len(rows), -1).to(grad.dtype),
                rows.sum(0) if ctx.needs_input_grad[2] else None,
                None,
            )
