"""Batch norm in one process as an operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.batch_norm.checks import check_input, check_per_channel, one_value_error
from apex._ops.batch_norm.course import TWINS, Settings, dense, gradients, is_channels_last, kernels
from apex._ops.batch_norm.twin import batch_norm_torch, needs_no_cast
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.operation import Operation, Results
from apex._runtime.torch_private import is_plain_eager

# Below this many elements, PyTorch's operator has finished before Python could have launched ours.
SMALL = 2**24
# Unless channels are last, it gives each to one block of threads, so a channel may have only this many.
SMALL_CHANNEL = 2**17


class BatchNorm(Operation):
    """From x, z, the weight, the bias, the three buffers and `Settings` but for the last: y, then the moments.

    With `from_batch` it updates the buffers, which an operator may not do. So its operator must then be given none.
    """

    name, tensors, differentiable = "batch_norm", 7, 4
    is_twin_told_wanted = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return x, x.flip(0), x[0].contiguous(), x[1].contiguous(), None, None, None, True, 0.1, 1, 1e-5, True, False

    def check(self, x: Tensor, z: Any, weight: Any, bias: Any, mean: Any, variance: Any, *others: Any) -> Settings:
        _, from_batch, momentum, axis, eps, relu, is_shared = others
        if torch.jit.is_tracing():  # sizes are tensors there, and the operator checks them anyway
            return Settings(from_batch, momentum, axis, eps, relu, is_shared, False)
        check_input(x, z=z)
        check_per_channel(x, axis, weight=weight, bias=bias, running_mean=mean, running_var=variance)
        if (mean is None) != (variance is None):
            raise ValueError("running_mean and running_var must both be tensors, or both be None.")
        if from_batch and not is_shared and 0 < x.numel() == x.shape[axis]:
            raise one_value_error(x)
        return Settings(from_batch, momentum, axis, eps, relu, is_shared, is_channels_last(x, axis))

    def suits_kernels(self, *arguments: Any) -> bool:
        has_channels = arguments[0].shape[Settings(*arguments[7:]).axis] > 0
        return has_channels and all(vector is None or vector.is_contiguous() for vector in arguments[2:6])

    def is_small(self, *arguments: Any) -> bool:
        (x, z), settings = arguments[:2], Settings(*arguments[7:])
        return (
            x.numel() < SMALL
            and (settings.channels_last or settings.axis == -1 or x.numel() < SMALL_CHANNEL * x.shape[1])
            and not (settings.is_shared or settings.relu or z is not None or settings.momentum is None)
            and needs_no_cast(x, settings.axis, settings.from_batch)
            and all(vector is not None and vector.dtype is torch.float32 for vector in arguments[2:6])
        )

    def gains_when_compiled(self, *arguments: Any) -> bool:
        return False

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        relu = options[4]
        return tensors[0], tensors[1] if relu else None, tensors[2], tensors[3], results[1]

    def twin(self, x: Tensor, z: Any, weight: Any, bias: Any, *others: Any) -> Tensor:
        mean, variance, batches, from_batch, momentum, axis, eps, relu, _, channels_last = others
        is_eager = is_plain_eager() and type(x) in PLAIN_TYPES
        x, running = dense(x, channels_last) if is_eager else x, (mean, variance, batches, momentum)
        return batch_norm_torch(x, z, weight, bias, running, from_batch, axis, eps, relu, is_eager)

    def forward(
        self,
        x: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        batches: Tensor | None,
        from_batch: bool,
        momentum: float | None,
        axis: int,
        eps: float,
        relu: bool,
        is_shared: bool,
        channels_last: bool,
    ) -> Results:
        passes, x, z = kernels(), dense(x, channels_last), z if z is None else dense(z, channels_last)
        if from_batch:
            moments = passes.measure(x, axis, running_mean, running_var, batches, momentum)
        else:
            moments = _snapshot(running_mean, running_var)
        return passes.normalise(x, z, moments, weight, bias, axis, eps, relu), moments

    def forward_shapes(self, x: Tensor, *others: Any) -> Results:
        settings = Settings(*others[6:])
        moments = x.new_empty(2 * x.shape[settings.axis] + int(settings.from_batch), dtype=torch.float32)
        return torch.empty_like(dense(x, settings.channels_last)), moments

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        moments: Tensor,
        from_batch: bool,
        momentum: float | None,
        axis: int,
        eps: float,
        relu: bool,
        is_shared: bool,
        channels_last: bool,
        wanted: Sequence[bool],
    ) -> Results:
        options = (from_batch, momentum, axis, eps, relu, is_shared, channels_last)
        return gradients(kernels(), dy, (x, z, weight, bias, moments), options, wanted)

    def backward_shapes(self, dy: Tensor, x: Tensor, z: Any, weight: Any, bias: Any, *others: Any) -> Results:
        *_, channels_last, wanted = others
        likes = (dense(x, channels_last), dense(x, channels_last), weight, bias)
        return [torch.empty_like(like) if wants and like is not None else None for like, wants in zip(likes, wanted)]

    def backward_twin(self, dy: Tensor, *others: Any) -> Results:
        return gradients(TWINS, dy, others[:5], others[5:-1], others[-1])


BATCH_NORM = BatchNorm()


def _snapshot(running_mean: Any, running_var: Any) -> Tensor:
    """A copy, since training may move the buffers before the backward pass."""
    return torch.cat((running_mean.float(), running_var.float())).detach()
