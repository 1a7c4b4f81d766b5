"""Scaling, copying, converting and measuring lists of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops.multi_tensor import AT_ONCE, Measures, Outcome, Plan, Rule, Scalar, TensorLists, Work, foreach

Tensors = Sequence[Tensor]


def scale(sources: Tensors, targets: Tensors, factor: Scalar, flag: Tensor | None = None, plan: Plan = AT_ONCE) -> None:
    """targets ← sources · factor. Sets `flag` if a source is not finite."""
    checked = flag is not None
    if sources is targets:
        plan.apply(TensorLists([sources]), _SCALE[0, checked], factor, flag=flag)
    else:
        plan.apply(TensorLists([sources, targets]), _SCALE[1, checked], factor, flag=flag)


def copy(sources: Tensors, targets: Tensors, skip: Tensor | None = None, plan: Plan = AT_ONCE) -> None:
    """targets ← sources, unless `skip` is non-zero, as a write that autograd learns of."""
    plan.apply(TensorLists([sources, targets], visible=(1,)), _COPY, 1.0, skip=skip)


def scale_each(sources: Tensors, targets: Tensors, factors: Tensor, skip: Tensor | None = None) -> None:
    """Each target ← its source times its entry of `factors`."""
    TensorLists([sources, targets]).apply(_SCALE_EACH, 1.0, per_tensor=[factors], skip=skip)


def rescale(
    tensors: Tensors, factor: Scalar, drop_nonfinite: Scalar = 0.0, skip: Tensor | None = None, plan: Plan = AT_ONCE
) -> None:
    """Multiply in place, unless `skip` is non-zero. If `drop_nonfinite` is non-zero, inf and NaN become 0."""
    plan.apply(TensorLists([tensors]), _RESCALE, factor, drop_nonfinite, skip=skip)


def axpby(
    x: Tensors,
    y: Tensors,
    out: Tensors,
    a: Scalar,
    b: Scalar,
    flag: Tensor | None,
    check: tuple[bool, bool],
    plan: Plan = AT_ONCE,
) -> None:
    """out ← a·x + b·y. Sets `flag` if x or y is not finite, as far as `check` asks."""
    plan.apply(TensorLists([x, y, out]), _AXPBY, a, b, *check, flag=flag)


def norms(lists: TensorLists, factor: Scalar = 1.0, flag: Tensor | None = None, *, each: bool = False) -> Measures:
    """The 2-norm of the first list times `factor`: in total and, if asked, of each tensor."""
    return lists.apply(NORM, factor, flag=flag, each=each, total=True)


def total_norm(parts: Sequence[TensorLists], factor: Scalar = 1.0, flag: Tensor | None = None) -> Tensor:
    """The 2-norm of the first lists of all `parts` together, of shape (1,)."""
    totals = [norms(lists, factor, flag).total for lists in parts]
    if len(totals) == 1:
        return totals[0]
    return torch.linalg.vector_norm(torch.cat([total.to(totals[0].device) for total in totals]), dim=0, keepdim=True)


def scale_with_norms(sources: Tensors, targets: Tensors, factor: Scalar, flag: Tensor | None, each: bool) -> Measures:
    """`scale`, returning the norms of the sources."""
    return TensorLists([sources, targets]).apply(_SCALE_WITH_NORMS, factor, flag=flag, each=each, total=True)


def flag_nonfinite(tensors: Tensors, flag: Tensor) -> None:
    TensorLists([tensors]).apply(_FINITE, 1.0, flag=flag)


def flag_nonfinite_every(x: Tensor, stride: int, flag: Tensor, clear_first: bool) -> None:
    """`flag_nonfinite` on every `stride`-th element in memory order. uint8 is read as in `convert`."""
    if stride < 1:
        raise RuntimeError(f"stride is {stride}, but it must be at least 1.")
    in_memory_order = x.detach().permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    sample = in_memory_order.reshape(-1)[:: int(stride)]
    if clear_first:
        flag.zero_()
    flag_nonfinite([sample.view(torch.float8_e5m2).half() if x.dtype == torch.uint8 else sample], flag)


def convert(sources: Tensors, targets: Tensors, skip: Tensor | None) -> None:
    """A converting copy, in which uint8 stands for e5m2: the high byte of a float16, with ties rounded away from 0."""
    TensorLists([sources, targets])  # checks every pair before any is written
    kinds = [(source.dtype == torch.uint8, target.dtype == torch.uint8) for source, target in zip(sources, targets)]
    for kind in set(kinds):
        columns = [[t for t, its in zip(column, kinds) if its == kind] for column in (sources, targets)]
        TensorLists(columns).apply(_CONVERT, kind == (True, False), kind == (False, True), skip=skip)


def _scale_rule(target: int, measure: str | None) -> Rule:
    def twin(work: Work, factor: Scalar) -> Outcome:
        x = work[0]
        measured = [] if measure is None else [foreach.norms(x) if measure == "norm" else foreach.peaks(x)]
        if target == 0:
            foreach.scale_(x, factor)
            return [x], measured
        return [x, foreach.weighted(work, x, factor)], measured

    return Rule("scale", twin, reads=(0,), writes=(target,), measure=measure, spares=target)  # type: ignore[arg-type]


def _scale_each_torch(work: Work, factor: Scalar, factors: Tensor) -> Outcome:
    return [work[0], foreach.scale_each_(foreach.copied(work, work[0]), factors * factor)], []


def _rescale_torch(work: Work, factor: Scalar, drop_nonfinite: Scalar) -> Outcome:
    if isinstance(drop_nonfinite, Tensor):
        drops = drop_nonfinite != 0
        for x, finite in zip(work[0], work.spare()):
            torch.where(drops, torch.nan_to_num(x, 0, 0, 0, out=finite), x, out=x)
    elif drop_nonfinite:
        for x in work[0]:
            x.nan_to_num_(0, 0, 0)
    foreach.scale_(work[0], factor)
    return work, []


def _axpby_torch(work: Work, a: Scalar, b: Scalar, check_x: float, check_y: float) -> Outcome:
    x, y, _ = work
    peaks = [foreach.peaks(tensors) for tensors, check in ((x, check_x), (y, check_y)) if check]
    foreach.scale_(out := foreach.copied(work, y), b)
    torch._foreach_add_(out, foreach.weighted(work, x, a))
    return [x, y, out], [torch.stack(peaks).amax(0) if peaks else x[0].new_zeros(len(x))]


def _norm_torch(work: Work, factor: Scalar) -> Outcome:
    return work, [foreach.norms(foreach.weighted(work, work[0], factor))]


def _peak_torch(work: Work, factor: Scalar) -> Outcome:
    return work, [(foreach.peaks(work[0]) * factor).abs()]


def _convert_torch(work: Work, from_bytes: float, to_bytes: float) -> Outcome:
    values = work[0]
    if from_bytes:
        values = [x.to(torch.uint8).view(torch.float8_e5m2).float() for x in values]
    if to_bytes:
        values = [_encode_e5m2(x.float()) for x in values]
    return [work[0], values], []


def _encode_e5m2(x: Tensor) -> Tensor:
    sign_and_exponent = (x.view(torch.int32) >> 23 << 23).view(torch.float32)
    return ((x + sign_and_exponent / 8).half().view(torch.int16) >> 8 & 255).to(torch.uint8)


NORM = Rule("measure", _norm_torch, reads=(0,), measure="norm", spares=1)
PEAK = Rule("measure", _peak_torch, reads=(0,), measure="peak")
_FINITE = Rule("measure", _peak_torch, reads=(0,), measure="finite")
_SCALE = {(i, checked): _scale_rule(i, "finite" if checked else None) for i in (0, 1) for checked in (False, True)}
_COPY = Rule("scale", lambda work, _: ([work[0], work[0]], []), reads=(0,), writes=(1,), computes=False)
_SCALE_WITH_NORMS = _scale_rule(1, "norm")
_SCALE_EACH = Rule("scale_each", _scale_each_torch, reads=(0,), writes=(1,), spares=1)
_RESCALE = Rule("rescale", _rescale_torch, reads=(0,), writes=(0,), spares=1)
_AXPBY = Rule("axpby", _axpby_torch, reads=(0, 1), writes=(2,), measure="finite", spares=2)
_CONVERT = Rule("convert", _convert_torch, reads=(0,), writes=(1,))
