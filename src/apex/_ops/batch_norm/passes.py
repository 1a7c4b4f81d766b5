"""The passes of batch norm in PyTorch operators, with the arguments and results of the kernels' functions.

`moments` is one vector: each channel's mean, then its biased variance, then the count of values in a channel. Where
`eps` is None, 1 / sqrt(variance + eps) stands in the variance's place. With g the gradient before the ReLU, `sums` is
each channel's Σ g, then its Σ g·(x − mean). The last three passes are differentiable.
"""

from typing import Any

import torch
from torch import Tensor

from apex._ops.batch_norm.ranks import summed
from apex._runtime.precision import compute_dtype
from apex._runtime.torch_private import holds_its_values, is_plain_eager


def measure(x: Tensor, axis: int, *running: Any) -> Tensor:
    """The moments of `x`. `running` is as for `pool`."""
    channels, dtype = x.shape[axis], compute_dtype(x)
    count = x.numel() // max(channels, 1)
    if _has_fused_operators(x):
        mean, variance = torch.batch_norm_update_stats(_channels_second(x, axis), None, None, 0.0)
    else:
        values = x.to(dtype)
        mean = _per_channel_sum(values, axis) / max(count, 1)
        centred = values - _spread_over(mean, x, axis)
        error = _per_channel_sum(centred, axis) / max(count, 1)  # what rounding took from a large mean
        variance = (_per_channel_sum(centred.square_(), axis) / max(count, 1) - error * error).clamp_(min=0)
        mean = mean + error
    return _with_update(mean, variance, mean.new_full((1,), count), *running)


def pool(rows: Tensor, *running: Any) -> Tensor:
    """The moments of a whole from those of its parts, one to a row.

    `running` is the running mean and variance and the count of batches, each updated unless None, and the momentum.
    """
    channels = rows.shape[1] // 2
    counts = rows[:, -1:]
    means, variances = rows[:, :-1].where(counts > 0, 0.0).split_with_sizes([channels, channels], 1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    origin = means.index_select(0, counts.argmax(0))  # keeps every digit when the means dwarf their differences
    shift = (shares * (means - origin)).sum(0)
    distances = means - origin - shift
    return _with_update(
        origin[0] + shift, (shares * variances + shares * distances * distances).sum(0), count, *running
    )


def count_batch(batches: Tensor | None, momentum: float | None, dtype: torch.dtype) -> Tensor | float:
    """Counts one more batch, and returns its share in the running statistics."""
    if batches is not None:
        batches.add_(1)
        if momentum is None:
            return batches.to(dtype).reciprocal()
    return momentum or 0.0


def move_running(running: Tensor, new: Tensor, share: Tensor | float, where: Tensor | None = None) -> None:
    moved = (1 - share) * running.to(torch.promote_types(running.dtype, new.dtype)) + share * new
    running.copy_(moved if where is None else moved.where(where, running))


def update_running(moments: Tensor, *running: Any) -> None:
    running_mean, running_var, batches, momentum = running
    share = count_batch(batches, momentum, moments.dtype)
    if running_mean is not None:
        mean, variance, count = moments.split_with_sizes([running_mean.shape[0], running_mean.shape[0], 1])
        move_running(running_mean, mean, share, count > 1)
        move_running(running_var, variance * (count / (count - 1)), share, count > 1)


def _with_update(mean: Tensor, variance: Tensor, count: Tensor, *running: Any) -> Tensor:
    moments = torch.cat((mean, variance, count))
    update_running(moments, *running)
    return moments


def as_function_of(moments: Tensor, x: Tensor, axis: int, group: Any) -> Tensor:
    """The same moments, but differentiable with respect to the `x` of every rank."""
    mean, count = moments[: x.shape[axis]], moments[-1:]
    centred = x.to(moments.dtype) - _spread_over(mean, x, axis)
    powers = torch.cat((_per_channel_sum(centred, axis), _per_channel_sum(centred * centred, axis)))
    error, square = (summed(powers, group) / count.clamp(min=1)).chunk(2)
    return torch.cat((mean + error, square - error * error, count))


def normalise(
    x: Tensor,
    z: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    axis: int,
    eps: float | None,
    relu: bool,
) -> Tensor:
    y = _before_relu(x, z, moments, weight, bias, axis, eps)
    return (y.relu_() if relu else y).to(x.dtype)


def local_gradients(
    dy: Tensor,
    x: Tensor,
    z: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    axis: int,
    eps: float | None,
    relu: bool,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """Those that are `wanted` of: dx for constant moments, g, dweight, dbias and the sums."""
    mean, rstd, gain = _unpack(moments, weight, x.shape[axis], eps)
    g = dy.masked_fill(_before_relu(x, z, moments, weight, bias, axis, eps) <= 0, 0) if relu else dy
    dx = (g * _spread_over(gain * rstd, x, axis)).to(x.dtype) if wanted[0] else None
    if not any(wanted[2:]):
        return dx, g if wanted[1] else None, None, None, None
    wide = g.to(mean.dtype)  # PyTorch's operator would round the terms to 16 bits
    if _has_fused_operators(x, g):
        rows = (_channels_second(wide, axis), _channels_second(x.to(mean.dtype), axis))
        total, product, _, _ = torch.batch_norm_backward_reduce(*rows, mean, rstd, gain, True, False, False)
    else:
        total, product = _per_channel_sum(wide, axis), _per_channel_sum(wide * (x - _spread_over(mean, x, axis)), axis)
    dweight = (product * rstd).to(weight.dtype) if wanted[2] and weight is not None else None
    dbias = total.to(bias.dtype) if wanted[3] and bias is not None else None
    return dx, g if wanted[1] else None, dweight, dbias, torch.cat((total, product)) if wanted[4] else None


def input_gradient(
    dy: Tensor,
    x: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    sums: Tensor,
    axis: int,
    eps: float | None,
    relu: bool,
) -> Tensor:
    """dx for moments that depend on `x`. After an added z, `dy` must be g already."""
    mean, rstd, gain = _unpack(moments, weight, x.shape[axis], eps)
    g = dy.masked_fill(_before_relu(x, None, moments, weight, bias, axis, eps) <= 0, 0) if relu else dy
    offset, product = (sums / moments[-1:].clamp(min=1)).chunk(2)
    if _has_fused_operators(x, g):
        rows, one = (_channels_second(g, axis), _channels_second(x, axis)), x.new_ones(1, dtype=torch.int32)
        return _shaped_like(torch.batch_norm_backward_elemt(*rows, mean, rstd, gain, offset, product, one), x)
    scale = gain * rstd
    centre, base, slope, factor = (
        _spread_over(vector, x, axis) for vector in (mean, -offset * scale, -product * rstd * rstd * scale, scale)
    )
    return torch.addcmul(base, x - centre, slope).addcmul(g, factor).to(x.dtype)


def _before_relu(
    x: Tensor, z: Tensor | None, moments: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int, eps: Any
) -> Tensor:
    mean, rstd, gain = _unpack(moments, weight, x.shape[axis], eps)
    shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
    if _has_fused_operators(x):
        rows = _channels_second(x if z is None else x.to(mean.dtype), axis)  # the sum is rounded once
        y = _shaped_like(torch.batch_norm_elemt(rows, gain, shift, mean, rstd, 0.0), x)
    else:
        centre, scale, base = (_spread_over(vector, x, axis) for vector in (mean, gain * rstd, shift))
        y = torch.addcmul(base, x - centre, scale)
    return y if z is None else y.add_(z)


def _unpack(moments: Tensor, weight: Tensor | None, channels: int, eps: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, 1 / sqrt(variance + eps) and the weight."""
    mean, spread = moments[:channels], moments[channels : 2 * channels]
    gain = torch.ones_like(mean) if weight is None else weight.to(mean.dtype).contiguous()
    return mean, spread if eps is None else (spread + eps).rsqrt(), gain


def _has_fused_operators(x: Tensor, g: Tensor | None = None) -> bool:
    """Those of `torch.nn.SyncBatchNorm`, which exist only on a GPU and have no derivatives."""
    if not (x.is_cuda and is_plain_eager() and x.numel() > 0) or torch.is_grad_enabled():
        return False
    return g is None or (g.dtype is x.dtype and holds_its_values(g))


def _channels_second(x: Tensor, axis: int) -> Tensor:
    return x.flatten(0, -2) if axis == -1 else x


def _shaped_like(result: Tensor, x: Tensor) -> Tensor:
    return result.view(x.shape).detach()  # a Function's output cannot be changed in place if it is a view


def _spread_over(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    return vector if axis == -1 else vector.reshape([x.shape[1]] + [1] * (x.dim() - 2))


def _per_channel_sum(x: Tensor, axis: int) -> Tensor:
    return x.sum([dim for dim in range(x.dim()) if dim != axis % x.dim()])
