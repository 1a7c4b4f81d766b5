"""LAMB, on (g, p, m, v, copy).

The update u is needed twice: for its norm, and to move p. It is computed twice rather than stored, which moves as many
bytes, needs no temporary and leaves the gradients alone.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import AT_ONCE, Outcome, Plan, Rule, Scalar, TensorLists, Work, foreach
from apex._ops.updates.moments import Moments, split_decay
from apex._runtime.precision import HALF_DTYPES


def lamb(
    lists: TensorLists,
    moments: Moments,
    lr: Scalar,
    eps: Scalar,
    weight_decay: float,
    decoupled: bool,
    always_adapt: bool,
    grad_norm: Scalar,
    max_grad_norm: Scalar,
    scale: Scalar = 1.0,
    skip: Tensor | None = None,
    flag: Tensor | None = None,
    plan: Plan = AT_ONCE,
) -> None:
    """u = (m/c1) / (√(v/c2) + eps) + decay·p; p ← p − lr·(‖p‖/‖u‖)·u.

    g is first clipped by max_grad_norm / grad_norm, unless `max_grad_norm` is 0. The ratio is 1 if either norm is 0,
    or if there is neither decay nor `always_adapt`. `flag` is set if a norm is not finite.
    """
    shared = (scale, grad_norm, max_grad_norm, eps, *split_decay(weight_decay, decoupled), *moments)
    # u must come from unrounded moments, so narrower ones are stored only by the second pass.
    is_rounded = not (lists.dtypes(2) | lists.dtypes(3)).isdisjoint((*HALF_DTYPES, torch.uint8))
    measure, move = (_NORMS, _ADVANCE_AND_MOVE) if is_rounded else (_ADVANCE_WITH_NORMS, _MOVE)

    def update() -> None:
        norms = lists.apply(measure, *shared, skip=skip, flag=flag, each=True).each
        lists.apply(move, *shared, lr, always_adapt or weight_decay != 0, per_tensor=norms.unbind(), skip=skip)

    plan.prepare(lists, measure, *shared, skip=skip)
    plan.prepare(lists, move, lr, skip=skip)
    plan.then(update)


def lamb_stage1(
    lists: TensorLists, moments: Moments, eps: Scalar, decays: Tensor, grad_norm: Scalar, max_grad_norm: Scalar
) -> None:
    """On (g, p, m, v, u): advances the moments and stores u, with a decay for each tensor."""
    lists.apply(_STAGE1, 1.0, grad_norm, max_grad_norm, eps, 0.0, 0.0, *moments, per_tensor=[decays])


def lamb_stage2(lists: TensorLists, lr: Scalar, adapt: bool, weight_norms: Tensor, update_norms: Tensor) -> None:
    """On (p, u): moves p."""
    lists.apply(_STAGE2, lr, adapt, per_tensor=[weight_norms, update_norms])


def _update(work: Work, scalars: Any, advance: bool) -> list[Tensor]:
    g, p, m, v, _ = work
    (scale, norm, max_norm, eps, l2, decay), moments = scalars[:6], Moments(*scalars[6:13])
    if advance:
        clips = (max_norm > 0) & (norm > max_norm)
        factor = (
            torch.where(clips, max_norm / norm, 1.0) if isinstance(clips, Tensor) else max_norm / norm if clips else 1
        )
        moments.advance(foreach.weighted(work, g, scale * factor, p, l2), m, v)
    first, second = moments.corrections()
    foreach.scale_(divisors := foreach.roots(work, v), second**-0.5)
    foreach.scale_(update := foreach.divided_by_(m, divisors, eps), 1 / first)
    foreach.add_(update, p, decay)
    return update


def _move(p: list[Tensor], update: list[Tensor], lr: Scalar, adapt: float, p_norm: Tensor, u_norm: Tensor) -> None:
    """Overwrites `update`."""
    ratio = torch.where((p_norm != 0) & (u_norm != 0) & (adapt != 0), p_norm / u_norm, 1.0)
    torch._foreach_sub_(p, foreach.scale_each_(update, ratio * lr))


def _norms_torch(work: Work, *scalars: Any) -> Outcome:
    return work, [foreach.norms(work[1]), foreach.norms(_update(work, scalars, True))]


def _move_torch(work: Work, *scalars: Any, advance: bool = False) -> Outcome:
    _move(work[1], _update(work, scalars, advance), *scalars[13:])
    return [*work[:4], work[1]], []


def _stage1_torch(work: Work, *scalars: Any) -> Outcome:
    update = _update(work, scalars, True)
    torch._foreach_add_(update, foreach.scale_each_(foreach.copied(work, work[1]), scalars[13]))
    return [*work[:4], update], []


def _stage2_torch(work: Work, *scalars: Any) -> Outcome:
    _move(*work, *scalars)
    return work, []


_ALL = (0, 1, 2, 3)
_ADVANCE_WITH_NORMS = Rule("lamb_norms", _norms_torch, _ALL, writes=(2, 3), measure="norm", measured=2, spares=2)
_NORMS = Rule("lamb_norms", _norms_torch, _ALL, scratch=(2, 3), measure="norm", measured=2, spares=2)
_MOVE = Rule("lamb_move", _move_torch, reads=(1, 2, 3), writes=(1, 4), spares=1)
_ADVANCE_AND_MOVE = Rule(
    "lamb_advance_and_move", functools.partial(_move_torch, advance=True), _ALL, writes=(1, 2, 3, 4), spares=2
)
_STAGE1 = Rule("lamb_stage1", _stage1_torch, _ALL, writes=(2, 3, 4), spares=3)
_STAGE2 = Rule("lamb_stage2", _stage2_torch, reads=(0, 1), writes=(0,), scratch=(1,))
