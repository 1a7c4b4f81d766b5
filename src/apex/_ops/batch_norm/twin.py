"""Batch norm in one process, on PyTorch's own operator."""

import torch
from torch import Tensor

from apex._ops.batch_norm.passes import count_batch, move_running
from apex._runtime.autograd import materialise_gradient
from apex._runtime.precision import HALF_DTYPES, compute_dtype


def needs_no_cast(x: Tensor, axis: int, from_batch: bool) -> bool:
    """On 16-bit input, PyTorch's backward rounds the terms of its sums to 16 bits, unless cuDNN does the work."""
    if x.dtype not in HALF_DTYPES or not torch.is_grad_enabled():
        return True
    suits_cudnn = x.is_cuda and x.dtype is torch.float16 and x.dim() > 2 and axis == 1 and from_batch
    return suits_cudnn and torch.backends.cudnn.enabled


def batch_norm_torch(
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor | None, Tensor | None, Tensor | None, float | None],
    from_batch: bool,
    axis: int,
    eps: float,
    relu: bool,
    is_eager: bool,
) -> Tensor:
    """`running` is the running mean and variance, the count of batches and the momentum."""
    running_mean, running_var, batches, momentum = running
    dtype = compute_dtype(x, z, weight, bias, running_mean, running_var)
    values = x.flatten(0, -2) if axis == -1 else x
    if z is not None or dtype is torch.float64 or not needs_no_cast(x, axis, from_batch):  # y + z is rounded once
        values = values.to(dtype)
    # Without a float32 vector beside it, 16-bit input would get 16-bit statistics.
    gain = values.new_ones(values.shape[1], dtype=dtype) if weight is None else weight.to(dtype)
    shift = torch.zeros_like(gain) if bias is None else bias.to(dtype)
    is_cudnn_on = torch.backends.cudnn.enabled
    if running_mean is None or running_var is None:
        y = torch.batch_norm(values, gain, shift, None, None, True, 0.0, eps, is_cudnn_on)
    elif not from_batch or (momentum is not None and running_mean.dtype is running_var.dtype is dtype):
        mean, variance = running_mean.to(dtype), running_var.to(dtype)
        y = torch.batch_norm(values, gain, shift, mean, variance, from_batch, momentum or 0.0, eps, is_cudnn_on)
    else:  # the operator takes neither buffers of another dtype, nor a momentum that is on the device
        mean, variance = torch.zeros_like(running_mean, dtype=dtype), torch.zeros_like(running_var, dtype=dtype)
        y = torch.batch_norm(values, gain, shift, mean, variance, True, 1.0, eps, is_cudnn_on)
        share = count_batch(batches, momentum, dtype)
        batches = None
        if values.numel():
            move_running(running_mean, mean, share)
            move_running(running_var, variance, share)
    if is_eager and not relu:  # whose backward makes a new tensor anyway
        materialise_gradient(y)
    if batches is not None:
        batches.add_(1)
    if axis == -1:
        y = y.reshape(x.shape)
    if z is not None:
        y = y + z
    return (y.relu() if relu else y).to(x.dtype)
