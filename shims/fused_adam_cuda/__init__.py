"""The Adam of 2019 on given tensors, and its helpers. Here `mode` 0 puts eps inside the root, and 1 outside."""

from torch import Tensor

from apex._ops import scaling
from apex._ops.multi_tensor import Scalar, TensorLists
from apex._ops.multi_tensor.arguments import Lists, unpack
from apex._ops.updates.adam import adam_2019
from apex._ops.updates.moments import Moments

# fmt: off


def adam(
    p: Tensor, p_copy: Tensor, m: Tensor, v: Tensor, g: Tensor, lr: Scalar, beta1: float, beta2: float, eps: float,
    grad_scale: Scalar, step: Scalar, mode: int, bias_correction: int, weight_decay: float,
) -> None:
    """The rule of `apex.contrib.optimizers.FusedAdam` on g / grad_scale. `p_copy` receives p, unless it is empty."""
    lists = [[p], [m], [v], [g], *([[p_copy]] if p_copy.numel() else [])]
    adam_mt(0, None, lists, lr, beta1, beta2, eps, grad_scale, step, mode, bias_correction, weight_decay)


def adam_mt(
    chunk_size: int, noop_flag: Tensor | None, tensor_lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    grad_scale: Scalar, step: Scalar, mode: int, bias_correction: int, weight_decay: float,
) -> None:
    """The same over lists, whatever the flag holds."""
    p, m, v, g, copy = unpack(tensor_lists, "p m v g [copy]", 5)
    moments = Moments.of((beta1, beta2), step, bool(bias_correction))
    adam_2019(TensorLists([g, p, m, v, copy]), moments, lr, eps, weight_decay, not mode, 1 / grad_scale)


# fmt: on


def maybe_cast(noop_flag: Tensor, source: Tensor, target: Tensor) -> None:
    """A converting copy, unless the flag is set. uint8 holds e5m2 floats: the high byte of a float16."""
    maybe_cast_mt(0, noop_flag, [[source], [target]])


def maybe_cast_mt(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists) -> None:
    """The same over lists."""
    sources, targets = unpack(tensor_lists, "source target")
    scaling.convert(sources, targets, noop_flag if noop_flag.numel() else None)


def strided_check_finite(noop_flag: Tensor, x: Tensor, stride: int, clear_first: bool) -> None:
    """Sets the flag if any of the elements 0, stride, 2·stride, ... is not finite. uint8 is read as e5m2."""
    scaling.flag_nonfinite_every(x, stride, noop_flag, bool(clear_first))
