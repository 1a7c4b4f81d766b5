"""OpenFold's attention: softmax(q·kᵀ/√d + bias + (mask − 1)·inf)·v, on (…, heads, length, d) tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops.attention import attend
from apex._runtime.operands import check_alike, check_device, check_floating
from apex._runtime.precision import autocast_off, compute_dtype

__all__ = ["AttnBiasJIT", "AttnNoBiasJIT", "AttnTri", "CanSchTriMHA", "disable", "enable", "is_enabled"]

_is_enabled = False


def AttnTri(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    inf: float = 1e9,
    is_training: bool = True,
) -> Tensor:
    """In the dtype of `q`, also under autocast. `mask` is 1 for a key to keep; it and `bias` broadcast to the scores.

    A query whose keys are all hidden attends as if none were, as the formula has it. `is_training` changes nothing.
    """
    _check(q, k, v, mask, bias)
    with autocast_off(q):
        shift = None if mask is None else _hiding(mask, inf, q)
        if bias is not None:
            shift = bias.to(q.dtype) if shift is None else bias.to(q.dtype) + shift
        if shift is not None:  # PyTorch's kernels want its rows dense
            shift = _batched(shift.expand(*shift.shape[:-1], k.shape[-2]).contiguous(), q)
        keys, values = (_batched(x.to(q.dtype), q).expand(-1, q.shape[-3], -1, -1) for x in (k, v))
        return attend(_batched(q, q), keys, values, shift, 0.0, max(1, q.shape[-1]) ** -0.5).reshape(q.shape)


def AttnBiasJIT(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, bias: Tensor, inf: float) -> Tensor:
    """`AttnTri`."""
    return AttnTri(query, key, value, mask, bias, inf)


def AttnNoBiasJIT(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, inf: float) -> Tensor:
    """`AttnTri` without a bias."""
    return AttnTri(query, key, value, mask, None, inf)


def CanSchTriMHA(in_shape: Sequence[int], has_bias: bool = True, inf: float = 1e9, training: bool = True) -> bool:
    """Whether to give `AttnTri` a query of this shape: any of 4 or 5 dimensions."""
    return len(in_shape) in (4, 5)


def enable() -> None:
    """Set the flag that `is_enabled` returns. Only callers read it."""
    global _is_enabled
    _is_enabled = True


def disable() -> None:
    """Clear that flag."""
    global _is_enabled
    _is_enabled = False


def is_enabled() -> bool:
    """False until `enable` is called."""
    return _is_enabled


def _hiding(mask: Tensor, inf: float, q: Tensor) -> Tensor:
    """(mask − 1)·inf, less each row's maximum, which no softmax notices, and small enough for the dtype of `q`."""
    keep = mask.detach().to(compute_dtype(q))
    top = keep.amax(-1, keepdim=True) if keep.numel() else keep
    return ((keep - top) * min(inf, torch.finfo(q.dtype).max / 2)).to(q.dtype)


def _batched(x: Tensor, q: Tensor) -> Tensor:
    """`x` with its last three dimensions, and one more for all of those that come before them in `q`."""
    last = (1, 1, *x.shape)[-3:]
    return x.expand(*q.shape[:-3], *last).reshape(q.shape[:-3].numel(), *last)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> None:
    check_floating("q", q)
    check_alike("k", k, q)
    check_alike("v", v, q)
    if q.dim() < 3 or k.dim() < 2 or k.shape[-2:] != v.shape[-2:] or k.shape[-1] != q.shape[-1]:
        raise RuntimeError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}, "
            "but need (…, heads, queries, d) and twice (…, heads, keys, d)."
        )
    keys, scores = (*q.shape[:-2], *k.shape[-2:]), (*q.shape[:-1], k.shape[-2])
    for name, x, shape in ("k", k, keys), ("v", v, keys), ("mask", mask, scores), ("bias", bias, scores):
        if x is not None:
            check_device(name, x, q)
            if x.dim() > len(shape) or any(size not in (1, full) for size, full in zip(x.shape[::-1], shape[::-1])):
                raise RuntimeError(f"{name} has shape {tuple(x.shape)}, which does not broadcast to {shape}.")
