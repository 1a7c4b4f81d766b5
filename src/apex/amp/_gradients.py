"""Scaling and unscaling the gradients of parameters, of whatever kind an optimizer accepts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._master_weights import flat_views
from apex._ops import scaling
from apex._ops.multi_tensor import Scalar
from apex._ops.precision import HALF_DTYPES


def is_ordinary(grad: Tensor) -> bool:
    """Not sparse, complex, sharded or part of a graph, each of which takes PyTorch's operators one tensor at a time."""
    return type(grad) is Tensor and grad.layout is torch.strided and not grad.requires_grad and not grad.is_complex()


def unscale(
    params: Sequence[Tensor], owners: Sequence[Tensor], earlier: Sequence[Any], inverse: Scalar, flag: Tensor | None
) -> None:
    """owner.grad ← earlier + p.grad·inverse, for p itself or its master. Sets `flag` if p.grad is not finite."""
    in_place: list[Tensor] = []
    copied: list[tuple[Tensor, Tensor]] = []
    added: list[tuple[Tensor, Tensor, Tensor]] = []
    for p, owner, before in zip(params, owners, earlier):
        grad = p.grad
        if grad is None:
            if before is not None:
                owner.grad = before
        elif not is_ordinary(grad) or (before is not None and not is_ordinary(before)):
            owner.grad = _sum(before, _multiplied(grad, inverse, flag).to(owner.dtype))
        elif before is not None:
            added.append((grad, before, grad if owner is p else before))
        elif owner is p:
            in_place.append(grad)
        else:
            owner.grad = target = torch.empty_like(owner)
            copied.append((grad, target))
    if in_place:
        scaling.scale(in_place, in_place, inverse, flag)
    if copied:
        sources, targets = zip(*copied)
        scaling.scale(sources, targets, inverse, flag)
    if added:
        x, y, out = zip(*added)
        scaling.axpby(x, y, out, inverse, 1.0, flag, (True, False))


def rescale(params: Sequence[Tensor], factor: Scalar, drop_nonfinite: Scalar = 0.0) -> None:
    """p.grad ← p.grad·factor."""
    ordinary = []
    for p in params:
        if (grad := p.grad) is not None:
            if is_ordinary(grad):
                ordinary.append(grad)
            else:
                p.grad = _multiplied(grad, factor, None).to(grad.dtype)
    if ordinary:
        scaling.rescale(ordinary, factor, drop_nonfinite)


def clear(params: Sequence[Tensor], to_none: bool) -> None:
    kept = []
    for p in params:
        if to_none:
            p.grad = None
        elif (grad := p.grad) is not None:
            if is_ordinary(grad):
                kept.append(grad)
            else:
                p.grad = grad.detach().zero_()
    if kept:
        torch._foreach_zero_(kept)


def has_nonfinite(grads: Sequence[Tensor]) -> bool:
    if not grads:
        return False
    flag = torch.zeros(1, dtype=torch.int32, device=grads[0].device)
    scaling.flag_nonfinite([grad for grad in grads if is_ordinary(grad)], flag)
    for grad in grads:
        if not is_ordinary(grad):
            _multiplied(grad.detach(), 1.0, flag)
    return bool(flag.item())


def flatten_into(flat: Tensor, params: Sequence[Tensor]) -> None:
    """Fill `flat` with the gradients end to end, with zeros for those that are missing."""
    sources, targets = [], []
    for p, view in zip(params, flat_views(flat, params)):
        if p.grad is None:
            view.zero_()
        else:
            sources.append(p.grad.to_dense())
            targets.append(view)
    scaling.scale(sources, targets, 1.0)


def _multiplied(grad: Any, factor: Scalar, flag: Tensor | None) -> Tensor:
    grad = grad.float() if grad.dtype in HALF_DTYPES else grad
    grad = grad.coalesce() if grad.is_sparse else grad
    if flag is not None:
        bad = (~(grad if grad.layout is torch.strided else grad.values()).isfinite()).sum()
        bad = bad.full_tensor() if hasattr(bad, "full_tensor") else bad  # a DTensor's shards must agree
        flag.masked_fill_(bad.to(flag.device) != 0, 1)
    return grad * (factor.to(grad.device) if isinstance(factor, Tensor) else factor)


def _sum(before: Tensor | None, new: Tensor) -> Tensor:
    if before is None:
        return new
    return before + new if before.layout is torch.strided else new + before  # only the second may be sparse
