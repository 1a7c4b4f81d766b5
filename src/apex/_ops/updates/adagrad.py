"""Adagrad, on (g, p, sum of squares, copy)."""

import torch
from torch import Tensor

from apex._ops.multi_tensor import AT_ONCE, Outcome, Plan, Rule, Scalar, TensorLists, Work, foreach
from apex._ops.updates.moments import split_decay


def adagrad(
    lists: TensorLists,
    lr: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
    decoupled: bool,
    scale: Scalar = 1.0,
    skip: Tensor | None = None,
    plan: Plan = AT_ONCE,
) -> None:
    """sum ← sum + g²; p ← p − lr·(g / (√sum + eps) + decay·p)."""
    plan.apply(lists, _ADAGRAD, lr, scale, eps, *split_decay(weight_decay, decoupled), skip=skip)


def _adagrad_torch(work: Work, lr: Scalar, scale: Scalar, eps: Scalar, l2: Scalar, decay: Scalar) -> Outcome:
    g, p, total, _ = work
    d = foreach.weighted(work, g, scale, p, l2)
    torch._foreach_addcmul_(total, d, d)
    foreach.scale_(p, 1 - lr * decay)
    foreach.add_(p, foreach.divided_by_(d, foreach.roots(work, total), eps), -lr)
    return [g, p, total, p], []


_ADAGRAD = Rule("adagrad", _adagrad_torch, reads=(0, 1, 2), writes=(1, 2, 3), spares=2)
