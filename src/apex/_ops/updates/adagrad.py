"""Adagrad, on (g, p, sum of squares, copy)."""

import torch
from torch import Tensor

from apex._ops.multi_tensor import Columns, Outcome, Rule, Scalar, TensorLists, foreach
from apex._ops.updates.moments import split_decay


def adagrad(
    lists: TensorLists,
    lr: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
    decoupled: bool,
    scale: Scalar = 1.0,
    skip: Tensor | None = None,
) -> None:
    """sum ← sum + g²; p ← p − lr·(g / (√sum + eps) + decay·p)."""
    lists.apply(_ADAGRAD, lr, scale, eps, *split_decay(weight_decay, decoupled), skip=skip)


def _adagrad_torch(columns: Columns, lr: Scalar, scale: Scalar, eps: Scalar, l2: Scalar, decay: Scalar) -> Outcome:
    g, p, total, _ = columns
    d = foreach.added(foreach.scaled(g, scale), p, l2)
    torch._foreach_addcmul_(total, d, d)
    divisors = list(torch._foreach_sqrt(total))
    torch._foreach_add_(divisors, float(eps))
    foreach.scale_(p, 1 - lr * decay)
    foreach.add_(p, list(torch._foreach_div(d, divisors)), -lr)
    return [g, p, total, p], []


_ADAGRAD = Rule("adagrad", _adagrad_torch, reads=(0, 1, 2), writes=(1, 2, 3))
