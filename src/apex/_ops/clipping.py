"""Rewriting gradients by their norms: global clipping, and LARC's rates for each layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import Outcome, Plan, Rule, Scalar, TensorLists, Work, beside, foreach
from apex._ops.scaling import NORM, PEAK
from apex._runtime.precision import compute_dtype


def clip_by_norm(grads: Sequence[Tensor], max_norm: Scalar, norm_type: float, error_if_nonfinite: bool) -> Tensor:
    """g ← g · min(1, max_norm / (norm + 1e-6)). Returns the norm, 0-dim."""
    lists = TensorLists([grads])
    if norm_type in (2, math.inf):
        norm = lists.apply(NORM if norm_type == 2 else PEAK, 1.0, total=True).total[0]
    else:
        each = [torch.linalg.vector_norm(g.detach(), norm_type, dtype=compute_dtype(g)) for g in grads]
        each = [part.full_tensor() if hasattr(part, "full_tensor") else part for part in each]  # a DTensor's
        norm = torch.linalg.vector_norm(torch.stack([part.to(grads[0].device) for part in each]), norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of order {norm_type} of the gradients is non-finite ({norm.item()}), so none was clipped. "
            "Pass error_if_nonfinite=False to scale them regardless."
        )
    lists.apply(_CLIP, max_norm, norm)
    return norm


def clipped_factor(factor: Scalar, norm: Scalar, limit: float) -> Scalar:
    """`factor`, made smaller where it would leave gradients of this `norm` with a norm above `limit`."""
    factor = beside(norm, factor)
    excess = (norm * factor + 1e-6) / limit
    return factor / (excess.clamp(min=1.0) if isinstance(excess, Tensor) else max(excess, 1.0))


def larc_norms(lists: TensorLists) -> tuple[Tensor, ...]:
    """On (g, p): the norms of each g, and those of each p."""
    return lists.apply(_LARC_NORMS, each=True).each.unbind()


def larc(lists: TensorLists, norms: Sequence[Tensor], settings: tuple[Scalar, ...], plan: Plan) -> None:
    """On (g, p): g ← q·(g + decay·p), with q = trust·‖p‖ / (‖g‖ + decay·‖p‖ + eps), or min(q / lr, 1) if `clip`.

    `settings` are (lr, decay, trust, eps, clip). A gradient stays as it is if either norm is 0.
    """
    plan.apply(lists, _LARC, *settings, per_tensor=norms)


@torch.no_grad()
def undo_larc(lists: TensorLists, norms: Sequence[Tensor], settings: tuple[Any, ...]) -> None:
    """Up to rounding, and in place. The weights must be as they were."""
    for g, p, rate, share in zip(*lists.columns, *_larc_factors(*settings, *norms)):
        g.addcmul_(p, share.to(g.device), value=-1).div_(rate.where(rate != 0, 1.0).to(g.device))


def _clip_torch(work: Work, max_norm: Scalar, norm: Scalar) -> Outcome:
    factor = max_norm / (norm + 1e-6)
    foreach.scale_(work[0], factor.clamp(max=1.0) if isinstance(factor, Tensor) else min(factor, 1.0))
    return work, []


def _larc_norms_torch(work: Work) -> Outcome:
    return work, [foreach.norms(tensors) for tensors in work]


def _larc_factors(
    lr: Scalar, decay: Scalar, trust: float, eps: float, clip: float, g_norm: Tensor, p_norm: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of each g, and those of each p."""
    rate = trust * p_norm / (g_norm + decay * p_norm + eps)
    if clip:
        rate = torch.where(rate >= lr, 1.0, rate / lr)
    adapts = (p_norm != 0) & (g_norm != 0)
    return torch.where(adapts, rate, 1.0), torch.where(adapts, rate * decay, 0.0)


def _larc_torch(work: Work, *scalars: Any) -> Outcome:
    (g, p), (rates, shares) = work, _larc_factors(*scalars)
    torch._foreach_add_(foreach.scale_each_(g, rates), foreach.scale_each_(foreach.copied(work, p), shares))
    return work, []


_CLIP = Rule("clip", _clip_torch, reads=(0,), writes=(0,))
_LARC_NORMS = Rule("larc_norms", _larc_norms_torch, reads=(0, 1), measure="norm", measured=2)
_LARC = Rule("larc", _larc_torch, reads=(0, 1), writes=(0,), spares=1)
