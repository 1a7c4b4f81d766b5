"""Muon's two elementwise passes, on (g, p, momentum buffer, None, u, copy). Between them, u is orthogonalised."""

from torch import Tensor

from apex._ops.multi_tensor import Outcome, Plan, Rule, Scalar, TensorLists, Work, foreach


def find_direction(
    lists: TensorLists, momentum: float, nesterov: bool, scale: Scalar, skip: Tensor | None, plan: Plan
) -> None:
    """b ← momentum·b + (1 − momentum)·g; u ← (1 − momentum)·g + momentum·b if `nesterov`, else b."""
    shares = momentum, 1 - momentum
    plan.apply(lists, _DIRECTION, scale, *shares, *(shares[::-1] if nesterov else (0.0, 1.0)), skip=skip)


def move(lists: TensorLists, lr: Scalar, weight_decay: Scalar, ratio: float, skip: Tensor | None, plan: Plan) -> None:
    """p ← p − lr·(ratio·u + weight_decay·p)."""
    plan.apply(lists, _MOVE, lr, weight_decay, ratio, skip=skip)


def _direction_torch(work: Work, scale: Scalar, momentum: float, gain: float, of_g: float, of_buffer: float) -> Outcome:
    g, _, buffer, *_ = work
    foreach.scale_(buffer, momentum)
    foreach.add_(buffer, g, gain * scale)
    return [g, None, buffer, None, foreach.weighted(work, buffer, of_buffer, g, of_g * scale), None], []


def _move_torch(work: Work, lr: Scalar, decay: Scalar, ratio: float) -> Outcome:
    p, u = work[1], work[4]
    foreach.scale_(p, 1 - lr * decay)
    foreach.add_(p, u, -lr * ratio)
    return [None, p, None, None, u, p], []


_DIRECTION = Rule("muon_direction", _direction_torch, reads=(0, 2), writes=(2, 4), spares=1)
_MOVE = Rule("muon_move", _move_torch, reads=(1, 4), writes=(1, 5))
