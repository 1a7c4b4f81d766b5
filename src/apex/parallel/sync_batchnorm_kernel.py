"""Batch norm by statistics that the caller has measured."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from apex._distributed.collectives import has_process_group
from apex._ops.batch_norm import by_hand, peers
from apex._ops.batch_norm.ranks import summed
from apex._runtime.precision import compute_dtype

__all__ = ["SyncBatchnormFunction"]


class SyncBatchnormFunction(torch.autograd.Function):
    """y = weight·(x − running_mean) / sqrt(running_variance + eps) + bias, with channels in dimension 1.

    The two statistics are not changed, and backward takes them for those of the batch on all ranks. It averages each
    rank's means over `process_group`, by `world_size`. The gradients of the weight and the bias are this rank's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor,
        running_variance: Tensor,
        eps: float,
        process_group: Any,
        world_size: int,
    ) -> Tensor:
        ctx.group, ctx.world_size = peers(process_group), world_size if has_process_group() else 1
        if not ctx.world_size >= 1:
            raise ValueError(f"world_size is {world_size}, but it must be the number of ranks in process_group.")
        dtype = compute_dtype(input)
        # A copy, since callers go on to update their statistics in place.
        mean, rstd = running_mean.to(dtype, copy=True), (running_variance.to(dtype) + eps).rsqrt()
        ctx.save_for_backward(input, weight, mean, rstd)
        return by_hand.normalised(input, None, mean, rstd, weight, bias, False, 1).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        x, weight, mean, rstd = ctx.saved_tensors
        total, product = by_hand.gradient_sums(grad_output, x, mean, rstd, None, 1)[:2]
        wants_input, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dx = None
        if wants_input:
            count = max(1, x.shape[0] * x.shape[2:].numel())
            means = summed(torch.stack((total, product)) / count, ctx.group)
            ranks = mean.new_full((1,), ctx.world_size)
            dx = by_hand.input_gradient(grad_output, x, mean, rstd, weight, means[0], means[1], ranks, 1)
        return dx, product * rstd if wants_weight else None, total if wants_bias else None, *[None] * 5
