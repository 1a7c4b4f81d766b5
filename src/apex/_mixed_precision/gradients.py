"""Scaling and unscaling the gradients of parameters, of whatever kind an optimizer accepts."""

import operator
from collections.abc import Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from apex._distributed.flat import flat_views
from apex._ops import scaling
from apex._ops.multi_tensor import Plan, Scalar
from apex._runtime.precision import HALF_DTYPES
from apex._runtime.torch_private.shortcuts import empty_like_each

_TRAITS = operator.attrgetter("layout", "requires_grad", "dtype")


def assign(params: Sequence[Tensor], grads: Sequence[Any]) -> None:
    for p, grad in zip(params, grads):
        p.grad = grad


def are_ordinary(grads: Sequence[Any]) -> bool:
    """None of them is missing, sparse, complex, sharded or part of a graph. Those take PyTorch's operators."""
    return set(map(type, grads)) <= {Tensor} and all(
        layout is torch.strided and not (has_graph or dtype.is_complex)
        for layout, has_graph, dtype in set(map(_TRAITS, grads))
    )


def is_ordinary(grad: Tensor) -> bool:
    return type(grad) is Tensor and grad.layout is torch.strided and not grad.requires_grad and not grad.is_complex()


def unscale(
    plan: Plan, params: list[Tensor], owners: list[Tensor], earlier: Sequence[Any], inverse: Scalar, flag: Tensor | None
) -> None:
    """owner.grad ← earlier + p.grad·inverse, where `owners` are `params` themselves or their masters.

    `earlier` may be empty, and hold None. Sets `flag` if p.grad is not finite.
    """
    grads: list[Any] = [p.grad for p in params]
    is_in_place = owners is params
    if not (set(map(type, earlier)) <= {NoneType} and are_ordinary(grads)):
        alone, added = [], []
        for owner, grad, before in zip(owners, grads, earlier or [None] * len(grads)):
            if grad is None:
                plan.then(setattr, owner, "grad", before)
            elif not is_ordinary(grad) or (before is not None and not is_ordinary(before)):
                plan.then(setattr, owner, "grad", _sum(before, _multiplied(grad, inverse, flag).to(owner.dtype)))
            elif before is None:
                alone.append((owner, grad))
            else:
                added.append((grad, before, grad if is_in_place else before))
        if added:
            x, y, out = zip(*added)
            scaling.axpby(x, y, out, inverse, 1.0, flag, (True, False), plan)
        owners, grads = [owner for owner, _ in alone], [grad for _, grad in alone]
    if grads:
        targets = grads if is_in_place else empty_like_each(owners)
        scaling.scale(grads, targets, inverse, flag, plan)
        if not is_in_place:
            plan.then(assign, owners, targets)


def rescale(plan: Plan, params: Sequence[Tensor], factor: Scalar, drop_nonfinite: Scalar = 0.0) -> None:
    """p.grad ← p.grad·factor."""
    ordinary: list[Any] = [p.grad for p in params]
    if not are_ordinary(ordinary):
        for p, grad in zip(params, ordinary):
            if grad is not None and not is_ordinary(grad):
                plan.then(setattr, p, "grad", _multiplied(grad, factor, None).to(grad.dtype))
        ordinary = [grad for grad in ordinary if grad is not None and is_ordinary(grad)]
    if ordinary:
        scaling.rescale(ordinary, factor, drop_nonfinite, plan=plan)


def clear(params: Sequence[Tensor], to_none: bool = True) -> None:
    if to_none:
        for p in params:
            p.grad = None
        return
    kept = []
    for p in params:
        if (grad := p.grad) is not None:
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
