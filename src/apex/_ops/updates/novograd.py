"""NovoGrad, on (g, p, m, copy) and one running gradient norm per tensor."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import AT_ONCE, Outcome, Plan, Rule, Scalar, TensorLists, Work, foreach
from apex._ops.scaling import NORM, PEAK
from apex._ops.updates.moments import Moments

UNSET = -1.0  # a running norm that starts at the first norm measured


def check_norm_type(norm_type: Any) -> None:
    if norm_type not in (0, 2):
        raise RuntimeError(f"norm_type is {norm_type!r}, but NovoGrad takes 2, or 0 for the largest magnitude.")


def novograd(
    lists: TensorLists,
    running: Tensor,
    moments: Moments,
    lr: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
    inside: bool,
    norm_type: int,
    scale: Scalar = 1.0,
    skip: Tensor | None = None,
    flag: Tensor | None = None,
    plan: Plan = AT_ONCE,
) -> None:
    """Updates `running` in place, and divides g (if `inside`) or m by D = running/√c2 + eps."""
    check_norm_type(norm_type)
    if running.numel() != lists.count:
        raise RuntimeError(f"there are {running.numel()} running norms for {lists.count} tensors.")
    now = lists.apply(NORM if norm_type == 2 else PEAK, scale, flag=flag, each=True).each[0].to(running.device)
    old = torch.where(running < 0, now, running)
    if norm_type == 2:
        new = torch.lerp(old.square(), now.square().to(old.dtype), moments.gain2).sqrt()
    else:
        new = moments.beta2 * old + moments.gain2 * now
    new = new if skip is None else torch.where(skip.reshape(()).to(running.device) != 0, running, new)
    plan.then(running.copy_, new)
    plan.apply(lists, _NOVOGRAD, lr, scale, eps, weight_decay, inside, *moments, per_tensor=[running], skip=skip)


def _novograd_torch(
    work: Work, lr: Scalar, scale: Scalar, eps: Scalar, decay: Scalar, inside: float, *rest: Any
) -> Outcome:
    g, p, m, _ = work
    moments, running = Moments(*rest[:-1]), rest[-1]
    first, second = moments.corrections()
    inverse = 1 / (running / second**0.5 + eps)
    if inside:
        foreach.add_(d := foreach.scale_each_(foreach.copied(work, g), inverse * scale), p, decay)
        moments.advance(d, m, None)
        foreach.add_(p, m, -lr / first)
    else:
        moments.advance(foreach.weighted(work, g, scale), m, None)
        foreach.add_(update := foreach.scale_each_(foreach.copied(work, m), inverse / first), p, decay)
        foreach.add_(p, update, -lr)
    return [g, p, m, p], []


_NOVOGRAD = Rule("novograd", _novograd_torch, reads=(0, 1, 2), writes=(1, 2, 3), spares=2)
