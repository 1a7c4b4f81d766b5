"""The passes of batch norm for callers that do their own communication and autograd. Nothing here is differentiable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._ops.batch_norm.checks import check_input, check_per_channel
from apex._ops.batch_norm.course import TWINS, Passes, dense, is_channels_last, kernels
from apex._runtime.gate import use_kernel
from apex._runtime.operands import check_device, check_floating
from apex._runtime.precision import compute_dtype


def mean_and_variance(x: Tensor, axis: int) -> list[Tensor]:
    check_input(x)
    return _halves(_run(lambda passes: passes.measure, *_dense(x, axis), axis, None, None, None, None)[:-1])


def pooled(means: Tensor, variances: Tensor, counts: Tensor, eps: float) -> list[Tensor]:
    """The mean, the unbiased variance and 1 / sqrt(biased variance + eps), from the moments of the parts."""
    if means.dim() != 2 or variances.shape != means.shape or counts.numel() != means.shape[0]:
        raise RuntimeError(
            f"means, biased_variances and counts have shapes {tuple(means.shape)}, {tuple(variances.shape)} and "
            f"{tuple(counts.shape)}, but must be (ranks, channels), (ranks, channels) and (ranks,)."
        )
    check_floating("means", means)
    check_device("biased_variances", variances, means)
    check_device("counts", counts, means)
    moments = _run(
        lambda passes: passes.pool, _joined(means, means, variances, counts.reshape(-1, 1)), None, None, None, None
    )
    (mean, variance), count = _halves(moments[:-1]), moments[-1:]
    return [mean, variance * (count / (count - 1)), (variance + eps).rsqrt()]


def normalised(
    x: Tensor, z: Tensor | None, mean: Tensor, rstd: Tensor, weight: Any, bias: Any, relu: bool, axis: int
) -> Tensor:
    check_input(x, z=z)
    return _run(
        lambda passes: passes.normalise,
        *_dense(x, axis, z),
        *_norm(x, axis, mean, rstd, weight, bias),
        axis,
        None,
        bool(relu),
    )


def before_relu_gradient(
    dy: Tensor, x: Tensor, z: Tensor | None, mean: Tensor, rstd: Tensor, weight: Any, bias: Any, axis: int
) -> Tensor:
    check_input(x, grad_output=dy, z=z)
    x, dy, z = _dense(x, axis, dy, z)
    norm, wanted = _norm(x, axis, mean, rstd, weight, bias), (False, True, False, False, False)
    return _run(lambda passes: passes.local_gradients, dy, x, z, *norm, axis, None, True, wanted)[1].to(x.dtype)


def gradient_sums(dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, axis: int) -> list[Tensor]:
    """Σ dy, Σ dy·(x − mean), dweight and dbias. Without a weight, the last two are empty."""
    check_input(x, grad_output=dy)
    x, dy = _dense(x, axis, dy)
    norm = _norm(x, axis, mean, rstd, weight, weight)  # without a ReLU, the bias gives dbias its dtype and no more
    *_, dweight, dbias, sums = _run(
        lambda passes: passes.local_gradients, dy, x, None, *norm, axis, None, False, (False, False, *[True] * 3)
    )
    return _halves(sums) + ([sums.new_empty(0), sums.new_empty(0)] if weight is None else [dweight, dbias])


def input_gradient(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    product: Tensor,
    counts: Tensor,
    axis: int,
) -> Tensor:
    check_input(x, grad_output=dy)
    check_per_channel(x, axis, sum_dy=total, sum_dy_xmu=product)
    check_device("counts", counts, x)
    x, dy = _dense(x, axis, dy)
    norm = _norm(x, axis, mean, rstd, weight, None, counts.sum(dtype=compute_dtype(x)).reshape(1))
    return _run(lambda passes: passes.input_gradient, dy, x, *norm, _joined(x, total, product), axis, None, False)


def _run(pick: Callable[[Passes], Any], *arguments: Any) -> Any:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    with torch.no_grad():
        return pick(kernels() if use_kernel(*tensors) and tensors[0].numel() > 0 else TWINS)(*arguments)


def _dense(x: Tensor, axis: int, *others: Tensor | None) -> list[Any]:
    channels_last = is_channels_last(x, axis)
    return [dense(tensor, channels_last) for tensor in (x, *others)]


def _norm(x: Tensor, axis: int, mean: Tensor, rstd: Tensor, weight: Any, bias: Any, *count: Tensor) -> list[Any]:
    """The passes' `moments`, `weight` and `bias`."""
    check_per_channel(x, axis, mean=mean, inv_std=rstd, weight=weight, bias=bias)
    return [_joined(x, mean, rstd, *count), *[None if t is None else t.contiguous() for t in (weight, bias)]]


def _joined(x: Tensor, *parts: Tensor) -> Tensor:
    return torch.cat([part.detach().to(compute_dtype(x)) for part in parts], -1)


def _halves(vector: Tensor) -> list[Tensor]:
    """Copies, so that a caller can save one for backward and change the other in place."""
    return [half.clone() for half in vector.view(2, -1)]
