"""Adam, on (g, p, m, v, copy)."""

import dataclasses
import math
from typing import Any

from torch import Tensor

from apex._ops.multi_tensor import AT_ONCE, Outcome, Plan, Rule, Scalar, TensorLists, Work, foreach
from apex._ops.multi_tensor.arguments import Lists, unpack
from apex._ops.updates.moments import Moments, split_decay
from apex._runtime.torch_private.operators import fused_adam, fused_adamw


def adam(
    lists: TensorLists,
    moments: Moments,
    lr: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
    decoupled: bool,
    scale: Scalar | None = None,
    skip: Tensor | None = None,
    stores_gradients: bool = True,
    plan: Plan = AT_ONCE,
) -> None:
    """p ← p − lr·((m/c1) / (√(v/c2) + eps) + decay·p). With `stores_gradients`, g ← g·scale."""
    rule, scale = (_ADAM, 1.0) if scale is None else (_ADAM_UNSCALING if stores_gradients else _ADAM_SCALED, scale)
    l2, decay = split_decay(weight_decay, decoupled)
    l2 = -l2 if moments.gain1 < 0 else l2  # the decay must not be turned round with the gradient
    plan.apply(lists, rule, lr, scale, eps, l2, decay, *moments, skip=skip)


def multi_tensor_adam(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, mode: int, bias_correction: int, weight_decay: float,
) -> None:  # fmt: skip
    """`FusedAdam`'s rule with the arguments of `amp_C`, whatever the flag holds."""
    moments = Moments.of((beta1, beta2), step, bool(bias_correction))
    adam(TensorLists(unpack(tensor_lists, "g p m v", 5)), moments, lr, eps, weight_decay, bool(mode))


def adam_2019(
    lists: TensorLists,
    moments: Moments,
    lr: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
    eps_inside_sqrt: bool,
    scale: Scalar,
    skip: Tensor | None = None,
    plan: Plan = AT_ONCE,
) -> None:
    """p ← p − lr·(√c2/c1)·(m/D + decay·p), where D is √(v + eps) or √v + eps."""
    inside, outside = (eps, 0.0) if eps_inside_sqrt else (0.0, eps)
    plan.apply(lists, _ADAM_2019, lr, scale, inside, outside, weight_decay, *moments, skip=skip)


def _adam_fused(work: Work, lr: Any, scale: Scalar, eps: Scalar, l2: Scalar, decay: Scalar, *rest: Any) -> Outcome:
    g, p, m, v, _ = work
    moments = Moments(*rest)
    foreach.scale_(g, scale)
    # An infinite step count is how PyTorch's operator is told to correct nothing.
    is_corrected = max(moments.log_beta1, moments.log_beta2) > -math.inf
    (fused_adam if l2 else fused_adamw)(
        *(p, g, m, v, [], [work.as_tensor(moments.step if is_corrected else math.inf)] * len(p)),
        lr=lr.float() if isinstance(lr, Tensor) else lr,
        beta1=moments.beta1,
        beta2=moments.beta2,
        weight_decay=abs(float(l2)) or float(decay),
        eps=float(eps),
        amsgrad=False,
        maximize=moments.gain1 < 0,
    )
    return [g, p, m, v, p], []


def _adam_foreach(work: Work, lr: Scalar, scale: Scalar, eps: Scalar, l2: Scalar, decay: Scalar, *rest: Any) -> Outcome:
    g, p, m, v, _ = work
    moments = Moments(*rest)
    foreach.scale_(g, scale)
    moments.advance(foreach.weighted(work, g, 1.0, p, l2), m, v)
    first, second = moments.corrections()
    foreach.scale_(roots := foreach.roots(work, v), second**-0.5)
    foreach.scale_(p, 1 - lr * decay)
    foreach.add_(p, foreach.divided_by_(m, roots, eps), -lr / first)
    return [g, p, m, v, p], []


def _adam_2019_torch(
    work: Work, lr: Scalar, scale: Scalar, eps_inside: Scalar, eps_outside: Scalar, decay: Scalar, *rest: Any
) -> Outcome:
    g, p, m, v, _ = work
    moments = Moments(*rest)
    moments.advance(foreach.weighted(work, g, scale), m, v)
    first, second = moments.corrections()
    update = foreach.divided_by_(m, foreach.roots(work, v, eps_inside), eps_outside)
    foreach.add_(update, p, decay)
    foreach.add_(p, update, -lr * second**0.5 / first)
    return [g, p, m, v, p], []


_twin, _spares = (_adam_fused, 0) if fused_adam and fused_adamw else (_adam_foreach, 2)
_ADAM = Rule("adam", _twin, reads=(0, 1, 2, 3), writes=(1, 2, 3, 4), spares=_spares)
_ADAM_UNSCALING = dataclasses.replace(_ADAM, writes=(0, 1, 2, 3, 4))
_ADAM_SCALED = dataclasses.replace(_ADAM, scratch=(0,))
_ADAM_2019 = dataclasses.replace(_ADAM, kernel="adam_2019", twin=_adam_2019_torch, spares=2)
