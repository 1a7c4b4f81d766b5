"""SGD, on (g, p, momentum buffer or None, copy)."""

from torch import Tensor

from apex._ops.multi_tensor import AT_ONCE, Outcome, Plan, Rule, Scalar, TensorLists, Work, foreach
from apex._ops.updates.moments import split_decay


def sgd(
    lists: TensorLists,
    lr: Scalar,
    momentum: float,
    dampening: float,
    weight_decay: Scalar,
    nesterov: bool,
    wd_after_momentum: bool,
    first: bool,
    scale: Scalar = 1.0,
    skip: Tensor | None = None,
    plan: Plan = AT_ONCE,
) -> None:
    """b ← momentum·b + (1 − dampening)·g, or g if `first`; p ← p − lr·(g + momentum·b if `nesterov` else b)."""
    decays = split_decay(weight_decay, wd_after_momentum)
    first = first or lists.columns[2] is None
    plan.apply(lists, _SGD, lr, scale, *decays, float(momentum), 1.0 - float(dampening), nesterov, first, skip=skip)


def _sgd_torch(
    work: Work,
    lr: Scalar,
    scale: Scalar,
    l2: Scalar,
    decay: Scalar,
    momentum: float,
    gain: float,
    nesterov: float,
    first: float,
) -> Outcome:
    g, p, buffer, _ = work
    d = foreach.weighted(work, g, scale, p, l2)
    if first:
        buffer = d
    else:
        foreach.scale_(buffer, momentum)
        foreach.add_(buffer, d, gain)
    foreach.scale_(p, 1 - lr * decay)
    foreach.add_(p, foreach.weighted(work, d, 1.0, buffer, momentum) if nesterov else buffer, -lr)
    return [g, p, buffer, p], []


_SGD = Rule("sgd", _sgd_torch, reads=(0, 1, 2), writes=(1, 2, 3), spares=2)
