"""Checks the arguments of the rotary embedding, and works out its layouts and dtypes once for every path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._runtime.gate import KERNEL_DTYPES

_FLOATS = (*KERNEL_DTYPES, torch.float64)


class Settings(NamedTuple):
    interleaved: bool
    heads_dim: int
    eps: float | None  # None: there is no norm
    one_plus: bool  # the gain is 1 + weight
    # Without a norm q and k are not kept, so backward learns their layouts and dtypes here.
    q_order: tuple[int, ...]
    k_order: tuple[int, ...]
    q_dtype: torch.dtype
    k_dtype: torch.dtype
    output_dtype: torch.dtype


def settle(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    heads_dim: int,
    norm: bool,
    eps: float,
    zero_centered: bool,
    output_dtype: torch.dtype | None,
) -> Settings:
    check_heads_dim(heads_dim)
    for name, tensor in (("q", q), ("cos", cos), ("sin", sin)):
        _check_tensor(name, tensor, q)
    for name, optional in (("k", k), ("q_weight", q_weight), ("k_weight", k_weight)):
        if optional is not None:
            _check_tensor(name, optional, q)
    if k is None and k_weight is not None:
        raise ValueError("k_weight is given, but k is None. Give the weight of a single tensor as q_weight.")
    if not torch.jit.is_tracing():  # sizes are tensors there
        _check_shapes(q, k, q_weight, k_weight, heads_dim)
        _check_tables(q, cos, sin, heads_dim)
    if output_dtype is not None and output_dtype not in _FLOATS:
        raise TypeError(f"output_dtype is {output_dtype!r}, but must be torch.float16, bfloat16, float32 or float64.")
    norm = norm or q_weight is not None or k_weight is not None
    if norm:
        check_eps(eps)
    k = q if k is None else k
    return Settings(
        bool(interleaved),
        int(heads_dim),
        float(eps) if norm else None,
        bool(zero_centered),
        _memory_order(q),
        _memory_order(k),
        q.dtype,
        k.dtype,
        q.dtype if output_dtype is None else output_dtype,
    )


def check_heads_dim(heads_dim: int) -> None:
    if not isinstance(heads_dim, int) or heads_dim not in (1, 2):
        raise ValueError(
            f"heads_dim is {heads_dim!r}, but must be 1 for (batch, heads, seq, d) or 2 for (batch, seq, heads, d)."
        )


def check_eps(eps: float) -> None:
    if eps is None or not eps >= 0:
        raise ValueError(f"eps is {eps!r}, but must be a number, 0 or more.")


def check_heads(q: Tensor, heads_dim: int) -> None:
    if q.dim() != 4:
        dimensions = "heads, seq" if heads_dim == 1 else "seq, heads"
        raise ValueError(f"q has shape {tuple(q.shape)}, but must be (batch, {dimensions}, d).")


def _memory_order(x: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in. Features are always last, and a broadcast dimension keeps its place."""
    holds: Callable[[Any], bool] = bool
    if torch.compiler.is_compiling():  # a stride may depend on the data
        from torch.fx.experimental.symbolic_shapes import guard_or_false as holds
    order, strides = [0, 1, 2, 3], x.stride()
    for i in (0, 1, 0):
        outer, inner = order[i], order[i + 1]
        if holds(strides[outer] > 0) and holds(strides[outer] < strides[inner]):
            order[i], order[i + 1] = inner, outer
    return tuple(order)


def _check_tensor(name: str, tensor: Tensor, q: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}, but must be a tensor.")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError(f"{name} is nested or sparse, but must be an ordinary tensor.")
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must be float16, bfloat16, float32 or float64.")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}. Move one of them.")


def _check_shapes(
    q: Tensor, k: Tensor | None, q_weight: Tensor | None, k_weight: Tensor | None, heads_dim: int
) -> None:
    check_heads(q, heads_dim)
    if k is not None and (k.dim() != 4 or any(k.shape[dim] != q.shape[dim] for dim in (0, 3 - heads_dim, 3))):
        raise ValueError(
            f"k has shape {tuple(k.shape)} and q {tuple(q.shape)}, but they may differ only at heads_dim={heads_dim}. "
            "If their positions differ, rotate each in a call of its own."
        )
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None and weight.shape != q.shape[3:]:
            raise ValueError(f"{name} has shape {tuple(weight.shape)}, but must be ({q.shape[3]},), as one head is.")


def _check_tables(q: Tensor, cos: Tensor, sin: Tensor, heads_dim: int) -> None:
    batch, length, width = q.shape[0], q.shape[3 - heads_dim], q.shape[3]
    shape = tuple(cos.shape)
    if len(shape) == 4 and shape[heads_dim] == 1:
        shape = (shape[0], shape[3 - heads_dim], shape[3])
    if len(shape) == 2:
        shape = (1, *shape)
    if len(shape) != 3 or shape[1] != length or (shape[0] != batch and shape[0] != 1):
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}, but for q of shape {tuple(q.shape)} and heads_dim={heads_dim} it must "
            f"be ({length}, r) or ({batch} or 1, {length}, r), or the latter unsqueezed at heads_dim."
        )
    if sin.shape != cos.shape:
        raise ValueError(f"sin has shape {tuple(sin.shape)}, but cos {tuple(cos.shape)}.")
    if shape[2] % 2 != 0 or not 0 < shape[2] <= width:
        raise ValueError(f"cos has {shape[2]} features, but must have an even number from 2 to a head's {width}.")
