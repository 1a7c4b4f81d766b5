"""A linear layer's product, with the communication of its input gradient hidden behind the weight gradient."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.weight_gradient import accumulate_weight_gradient
from apex._runtime.operands import check_alike, follow_autocast
from apex._runtime.precision import autocast_off
from apex.transformer import parallel_state
from apex.transformer._collectives import Pending, gather_rows, sum_and_split_rows, sum_in_place
from apex.transformer.tensor_parallel import mappings


def linear_with_grad_accumulation_and_async_allreduce(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient_accumulation_fusion: bool,
    async_grad_allreduce: bool,
    sequence_parallel_enabled: bool = False,
) -> Tensor:
    """input·weightᵀ + bias, following autocast.

    With `async_grad_allreduce`, the input's gradient is summed over the tensor group. With
    `sequence_parallel_enabled`, the input is gathered along dimension 0, and its gradient is summed and split.
    With `gradient_accumulation_fusion`, the weight's gradient is added to `weight.main_grad` instead of `weight.grad`.
    """
    if input.dim() < (2 if sequence_parallel_enabled else 1) or input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but this rank's weight takes (sequence, ..., {weight.shape[-1]})."
        )
    check_alike("weight", weight, input)
    communicates = async_grad_allreduce or sequence_parallel_enabled
    communicates = communicates and parallel_state.get_tensor_model_parallel_world_size() > 1
    if not (communicates or gradient_accumulation_fusion):
        return F.linear(input, weight, bias)
    main_grad = functools.partial(_main_grad_of, weight) if gradient_accumulation_fusion else None
    operands = [None if tensor is None else follow_autocast(tensor) for tensor in (input, weight, bias)]
    return _Linear.apply(*operands, main_grad, communicates, communicates and sequence_parallel_enabled)


def _main_grad_of(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None:
        raise RuntimeError(
            "gradient_accumulation_fusion adds to weight.main_grad, but the weight has none. "
            f"Set it to zeros of shape {tuple(weight.shape)} before backward."
        )
    return main_grad


class _Linear(torch.autograd.Function):
    """Keeps only this rank's piece of a split input, and gathers it again in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        main_grad: Callable[[], Tensor] | None,
        communicates: bool,
        is_split: bool,
    ) -> Tensor:
        ctx.main_grad, ctx.communicates, ctx.is_split = main_grad, communicates, is_split
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        # Autograd forbids writing to a view made in here, and F.linear may return one.
        return F.linear(gather_rows(x).get() if is_split else x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        main_grad = ctx.main_grad() if needs_dweight and ctx.main_grad is not None else None
        dweight = None
        with autocast_off(dy):
            whole_x = _start_input(ctx, x) if needs_dweight else None
            dx = _start_input_gradient(ctx, dy @ weight) if needs_dx else None
            dy_rows = _rows(dy)
            if whole_x is not None and main_grad is not None:
                accumulate_weight_gradient(whole_x.get(), dy_rows, main_grad)
            elif whole_x is not None:
                dweight = dy_rows.t() @ _rows(whole_x.get())
            dbias = dy_rows.sum(0) if needs_dbias else None
        return None if dx is None else dx.get(), dweight, dbias, None, None, None


def _start_input(ctx: Any, x: Tensor) -> Pending:
    if torch.is_grad_enabled() and ctx.communicates:  # for a second derivative
        if ctx.is_split:
            return Pending(mappings.gather_from_sequence_parallel_region(x))
        return Pending(mappings.copy_to_tensor_model_parallel_region(x))
    return gather_rows(x, overlap=True) if ctx.is_split else Pending(x)


def _start_input_gradient(ctx: Any, partial: Tensor) -> Pending:
    if not ctx.communicates:
        return Pending(partial)
    if torch.is_grad_enabled():
        if ctx.is_split:
            return Pending(mappings.reduce_scatter_to_sequence_parallel_region(partial))
        return Pending(mappings.reduce_from_tensor_model_parallel_region(partial))
    return (sum_and_split_rows if ctx.is_split else sum_in_place)(partial.contiguous(), overlap=True)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
