"""The ways to call the row norm."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from apex._ops.row_norm.dtypes import NAMED_OUTPUTS, Output
from apex._ops.row_norm.operation import ROW_NORM, SMALL, SMALL_FOR_OPERATOR, pytorch_cost
from apex._ops.row_norm.settings import Settings, as_shape
from apex._ops.row_norm.twin import row_norm_backward_torch
from apex._runtime.autograd import GatedFunction
from apex._runtime.gate import PLAIN_TYPES, backend, use_kernel
from apex._runtime.precision import autocast_dtype
from apex._runtime.torch_private import is_plain_eager

_PLAIN = (*PLAIN_TYPES, type(None))
_SMALL_FOR_RMS = SMALL_FOR_OPERATOR if torch.__version__ >= "2.9" else SMALL  # before that, it is many kernels


def row_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: int | Sequence[int],
    eps: float | None,
    centred: bool,
    output: Output = "input",
    memory_efficient: bool = False,
    one_plus: bool = False,
    autocast: bool = False,
) -> Tensor:
    """The differentiable norm of `x`: contiguous, and not a view. `Settings` explains the options."""
    is_plain = type(x) in PLAIN_TYPES and type(weight) in _PLAIN and type(bias) in _PLAIN
    if not (is_plain and is_plain_eager()) or x.is_nested:
        options: Any = (shape, eps, centred, output, memory_efficient, one_plus, autocast)
        if isinstance(x, Proxy):  # torch.fx records the call whole, as it does torch.nn's layers
            return x.tracer.create_proxy("call_function", row_norm, (x, weight, bias, *options), {})
        return ROW_NORM(x, weight, bias, options)
    size, dtype = x.numel(), x.dtype
    if (  # a small problem that is just PyTorch's own: each microsecond on the way to it shows
        weight is not None
        and 0 < pytorch_cost(size, weight.numel()) < (SMALL_FOR_OPERATOR if centred else _SMALL_FOR_RMS)
        and x.is_cuda
        and weight.dtype is dtype
        and (bias is None or bias.dtype is dtype)
        and isinstance(shape, tuple)
        and (output in NAMED_OUTPUTS or output is dtype)
        and not (memory_efficient or one_plus or torch.is_autocast_enabled("cuda") or backend() == "triton")
    ):
        if not centred:
            return torch.rms_norm(x.contiguous(), shape, weight, eps)
        if eps is not None:
            return torch.layer_norm(x, shape, weight, bias, eps)
    shape = shape if type(shape) is torch.Size else as_shape(shape)
    options = (shape, None if eps is None else float(eps), centred, output, memory_efficient, one_plus, autocast)
    return ROW_NORM.outputs((x, weight, bias, options, autocast_dtype(x)))[0]


def row_norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor | None, Tensor]:
    """y, and flat statistics: the mean (None for RMS norm) and the reciprocal standard deviation. No autograd."""
    with torch.no_grad():
        forward: Any = ROW_NORM.forward if x.numel() and use_kernel(x, weight, bias) else ROW_NORM.forward_twin
        return forward(x, weight, bias, *settings)


def row_norm_backward(
    dy: Tensor,
    saved: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    settings: Settings,
) -> Sequence[Any]:
    """dx, dweight and dbias from what `row_norm_forward` gave. `saved` is the output if memory efficient, else x."""
    if dy.shape != saved.shape:
        raise RuntimeError(f"the gradient has shape {tuple(dy.shape)}, but the saved tensor {tuple(saved.shape)}.")
    if settings.memory_efficient or not settings.centred:
        mean = None
    elif mean is None:
        raise RuntimeError("mean is None, which is allowed only with memory_efficient=True.")
    rows = math.prod(saved.shape[: -len(settings.shape)])
    for name, statistic in (("mean", mean), ("invvar", rstd)):
        if statistic is not None and statistic.numel() != rows:
            raise RuntimeError(f"{name} has {statistic.numel()} elements, but the input has {rows} rows.")
    if saved.numel() and use_kernel(dy, saved, weight, bias, mean, rstd):
        mean = None if mean is None else mean.float()
        return ROW_NORM.backward(dy, saved, weight, bias, mean, rstd.float(), *settings, (True, True, True))
    with torch.no_grad():
        return row_norm_backward_torch(dy, saved, weight, bias, mean, rstd, settings)


class RowNormFunction(GatedFunction):
    """Base of the public norm Functions, whose `forward` is a call of `norm_in_function`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("apex."):
            cls.operation = functools.partial(cls.forward, None)


def norm_in_function(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
    """The body of a Function's `forward`, with the arguments of `row_norm`. Without a `ctx`, it is `row_norm`."""
    if ctx is None:
        return row_norm(x, weight, bias, *options)
    return ROW_NORM.forward_into(ctx, x, weight, bias, options)


def backward_from_context(ctx: Any, dy: Tensor) -> Sequence[Any]:
    """The body of its `backward`."""
    return ROW_NORM.backward_from(ctx, dy)
