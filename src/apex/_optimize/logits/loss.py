"""`F.cross_entropy` of lazy logits, without them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._optimize.logits.family import Readers
from apex._optimize.logits.formula import Formula
from apex._optimize.logits.linear import Linear
from apex._optimize.logits.witness import begin_check, check_memory
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.precision import autocast_dtype, compute_dtype
from apex._runtime.torch_private import is_plain_eager
from apex._runtime.torch_private.shortcuts import is_graph_retained
from apex._runtime.torch_private.subclasses import function_of, passes_gradients_on, will_run
from apex.nn.loss import linear_cross_entropy


def obstacle(
    logits: Tensor,
    formula: Formula,
    readers: Readers,
    target: Any,
    *,
    weight: Any,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
    **deprecated: Any,
) -> str:
    """Why PyTorch must compute this loss, or "". It also gets all that is wrong, to raise its own errors."""
    if type(target) is not Tensor or target.dtype != torch.int64:
        return "cross_entropy with targets that are not class indices"
    if not (
        formula.axis == 1
        and logits.numel()
        and target.shape == logits.shape[:1] + logits.shape[2:]
        and target.device == logits.device
        and (weight is None or _are_class_weights(weight, logits))
        and type(ignore_index) is int
        and reduction in ("mean", "sum", "none")
        and isinstance(label_smoothing, int | float)
        and 0 <= label_smoothing <= 1
        and all(value is None for value in deprecated.values())
        and is_plain_eager()
    ):
        return "cross_entropy with unusual arguments"
    if _is_recorded(logits):
        if readers:
            return "a request for the logits' gradient"
        if not _comes_straight_from_head(logits):
            return "an autograd Function or a new leaf between the head and the loss"
    return ""


def fused_loss(
    logits: Tensor, formula: Formula, readers: Readers, copy: Callable[[], Tensor], target: Tensor, options: Any
) -> Tensor:
    """`copy` makes logits that the loss may keep for itself."""
    dtype = _loss_dtype(logits)
    options = {name: options[name] for name in ("weight", "ignore_index", "reduction", "label_smoothing")}
    is_recorded, is_cast = _is_recorded(logits), formula.dtype in (torch.float16, torch.bfloat16)
    finish_check = begin_check(formula.witnesses)
    with (
        torch.set_grad_enabled(is_recorded),
        torch.autocast(logits.device.type, formula.dtype if is_cast else None, is_cast),
    ):
        input, weight, bias = formula.operands()
        scale, cap = formula.scale * (formula.cap or 1), formula.cap and abs(formula.cap)
        loss = linear_cross_entropy(input, weight, target, linear_bias=bias, logit_scale=scale, soft_cap=cap, **options)
    finish_check()
    if not is_recorded:
        return loss.to(dtype)
    return _EitherWay.apply(loss, copy(), target, options.pop("weight"), options, dtype, readers, formula.witnesses)


class _EitherWay(torch.autograd.Function):
    """Sends the gradient into the fused loss; or, if somebody has come to want theirs, through the logits."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None, *others: Any) -> Tensor:
        ctx.options, dtype, ctx.readers, witnesses = others
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(target, weight)
        ctx.held = logits, witnesses  # not saved, since hooks that offload saved tensors would compute them
        return loss.to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        target, weight = ctx.saved_tensors
        logits, witnesses = ctx.held
        if not is_graph_retained():
            del ctx.held
        if grad is None:
            return (None,) * 8
        is_differentiable = torch.is_grad_enabled()
        if not ctx.readers and will_run(ctx.next_functions[0][0]) and not is_differentiable:
            if ctx.options["reduction"] == "none":  # whose backward reads the weight again
                check_memory(witnesses[1:2])
            return grad, *(None,) * 7
        with torch.enable_grad():
            real = logits.clone().to(compute_dtype(logits))
            loss = F.cross_entropy(real, target, None if weight is None else weight.to(real.dtype), **ctx.options)
        (found,) = torch.autograd.grad(loss, real, grad.to(loss.dtype), create_graph=is_differentiable)
        return None, found, *(None,) * 6


def _is_recorded(logits: Tensor) -> bool:
    return logits.requires_grad and torch.is_grad_enabled()


def _loss_dtype(logits: Tensor) -> torch.dtype:
    return compute_dtype(logits) if autocast_dtype(logits) else logits.dtype


def _are_class_weights(weight: Any, logits: Tensor) -> bool:
    return (
        type(weight) in PLAIN_TYPES
        and weight.is_floating_point()
        and (weight.shape, weight.device, _loss_dtype(weight))
        == (logits.shape[1:2], logits.device, _loss_dtype(logits))
        and not weight.requires_grad
    )


def _comes_straight_from_head(logits: Tensor) -> bool:
    """PyTorch's own nodes are those of the operators in the formula. Another's backward could be anything."""
    edge: Any = logits.grad_fn, logits.output_nr
    while (node := edge[0]) is not None and node.next_functions:
        if (function := function_of(node)) is not None and not passes_gradients_on(node):
            return function is Linear
        edge = node.next_functions[0 if function is None else edge[1]]
    return False
