"""What runs in the place of a head's `forward`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._optimize.logits.family import Family, Report, Value
from apex._optimize.logits.formula import Formula
from apex._optimize.logits.linear import Linear
from apex._optimize.logits.tensor import LazyLogits
from apex._optimize.logits.witness import Witness
from apex._optimize.tracing.replaced import is_replaced
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.precision import autocast_dtype
from apex._runtime.torch_private import holds_its_values, is_plain_eager


def lazy_logits(input: Tensor, weight: Tensor, bias: Tensor | None, report: Report) -> Tensor:
    """`F.linear(input, weight, bias)`, put off.

    Calls `report(True, "")` when a loss is fused, and `report(False, why)` if the logits are computed before any was.
    """
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if not (is_plain_eager() and all(type(t) in PLAIN_TYPES and holds_its_values(t) for t in tensors)):
        report(False, "a tensor subclass, a tracer or a transform")
        return F.linear(input, weight, bias)
    if is_replaced("cross_entropy"):
        report(False, "a function that has replaced `torch.nn.functional.cross_entropy`")
        return F.linear(input, weight, bias)
    autocast = autocast_dtype(input)
    dtypes = {autocast if autocast and t.is_floating_point() and t.dtype != torch.float64 else t.dtype for t in tensors}
    if len(dtypes) > 1 or not _fit_together(input, weight, bias) or _is_decoding(input):
        return F.linear(input, weight, bias)
    formula = Formula(input, weight, bias, dtypes.pop(), tuple(map(Witness, tensors)), axis=input.dim() - 1)
    layout = torch.empty((*input.shape[:-1], len(weight)), dtype=formula.dtype, device="meta")
    return Linear.apply(input, weight, bias, lambda: LazyLogits(Value(Family(report), formula, layout)))


def _fit_together(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        input.is_floating_point()
        and not input.is_meta
        and weight.dim() == 2
        and input.shape[-1:] == weight.shape[1:]
        and input.device == weight.device
        and (bias is None or (bias.shape == weight.shape[:1] and bias.device == weight.device))
        and input.numel() * weight.numel() > 0
    )


def _is_decoding(input: Tensor) -> bool:
    """One position of each sequence, with no gradient: the next token is about to be drawn from it."""
    return not torch.is_grad_enabled() and input.dim() != 2 and input.shape[1:-1].numel() == 1
