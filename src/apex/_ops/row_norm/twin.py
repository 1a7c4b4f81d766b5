"""The row norm in PyTorch operators."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.row_norm.settings import Settings, least_gain
from apex._runtime.precision import autocast_off, compute_dtype
from apex._runtime.torch_private import is_exporting


def row_norm_torch(x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings) -> Tensor:
    """Differentiable to any order, and traceable."""
    x, weight, bias = _operands(x, weight, bias, settings, native=True)
    with autocast_off(x):
        if settings.centred:
            y = F.layer_norm(x, settings.shape, weight, bias, settings.eps)
        elif _is_spelled_out():
            y = _forward(x, weight, None, settings)[0]
        else:
            y = F.rms_norm(x.contiguous(), settings.shape, weight, settings.eps)
    return y if y.dtype == settings.output_dtype else y.to(settings.output_dtype)


def row_norm_forward_torch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor | None, Tensor]:
    x, weight, bias = _operands(x, weight, bias, settings)
    with autocast_off(x):
        y, mean, rstd = _forward(x, weight, bias, settings)
    return y.to(settings.output_dtype), None if mean is None else mean.flatten(), rstd.flatten()


def row_norm_backward_torch(
    dy: Tensor,
    saved: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    settings: Settings,
    drstd: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """If `saved` is the output, this can be differentiated again; `drstd` is then the gradient that reaches `rstd`."""
    dtype = torch.promote_types(compute_dtype(saved, weight, bias), rstd.dtype)
    width, flat = math.prod(settings.shape), (rstd.numel(), math.prod(settings.shape))
    values, gain, shift = _operands(saved, weight, bias, settings)
    values, grad, rstd = values.to(dtype).reshape(flat), dy.to(dtype).reshape(flat), rstd.reshape(-1, 1)
    gain = None if gain is None else gain.flatten()
    if settings.memory_efficient:
        normalised = values if shift is None else values - shift.flatten()
        if gain is not None:
            least, bound = least_gain(settings.eps), 2 * math.sqrt(width)  # see the kernel for the bound
            divisor = torch.where(gain < 0, gain.clamp(max=-least), gain.clamp(min=least))
            normalised = (normalised / divisor).clamp(-bound, bound)
    else:
        normalised = (values if mean is None else values - mean.reshape(-1, 1)) * rstd
    g = grad if gain is None else grad * gain
    slope = (g * normalised).mean(1, keepdim=True)
    if drstd is not None:
        slope = slope + drstd.reshape(-1, 1) * rstd / width
    dx = ((g - g.mean(1, keepdim=True) if settings.centred else g) - normalised * slope) * rstd
    return (
        dx.to(settings.input_dtype).reshape(saved.shape),
        None if weight is None else (grad * normalised).sum(0).to(weight.dtype).reshape(weight.shape),
        None if bias is None else grad.sum(0).to(bias.dtype).reshape(bias.shape),
    )


def _is_spelled_out() -> bool:
    """The ONNX exporters lack RMS norm's operator, or the fused one that it becomes on a GPU."""
    return torch.jit.is_tracing() or is_exporting()


def _forward(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor | None, Tensor]:
    if settings.centred:
        return torch.native_layer_norm(x, settings.shape, gain, bias, settings.eps)
    x = x.contiguous()
    rstd = ((x * x).mean(list(range(-len(settings.shape), 0)), keepdim=True) + settings.eps).rsqrt()
    return x * rstd if gain is None else x * rstd * gain, None, rstd


def _operands(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings, native: bool = False
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """x, the gain and the bias in one dtype. With `native`, 16-bit ones stay so where PyTorch's operator is exact."""
    dtype = x.dtype
    alike = (weight is None or weight.dtype == dtype) and (bias is None or bias.dtype == dtype)
    # On the CPU, layer_norm sums the gradients of 16-bit parameters in 16 bits.
    is_precise = dtype == torch.float32 or (dtype == settings.output_dtype and not x.is_cpu)
    is_exact = alike and not settings.one_plus and is_precise
    if native and is_exact and not (torch.jit.is_tracing() if settings.centred else _is_spelled_out()):
        return x, weight, bias
    dtype = compute_dtype(x, weight, bias)
    if weight is not None:
        weight = weight.to(dtype) + 1 if settings.one_plus else weight.to(dtype)
    return x.to(dtype), weight, None if bias is None else bias.to(dtype)
