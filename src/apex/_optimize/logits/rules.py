"""The operators that leave logits lazy.

A rule gets the formula, a meta tensor with the logits' layout, and the operator's other arguments. It returns the new
formula and layout, or None if the real logits are needed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._optimize.logits.formula import Formula, Operands
from apex._optimize.logits.witness import Witness
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.torch_private.subclasses import is_in_function_forward

aten = torch.ops.aten
Outcome = tuple[Formula, Tensor] | None
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _alias(formula: Formula, layout: Tensor) -> Outcome:
    return formula, aten.alias(layout)


def _clone(formula: Formula, layout: Tensor, memory_format: Any = None) -> Outcome:
    """Whoever copies logits means to keep them. Not so `contiguous`, nor DDP, which clones outputs in a Function."""
    if (memory_format == torch.contiguous_format and not layout.is_contiguous()) or is_in_function_forward():
        return formula, aten.clone(layout, memory_format=memory_format)
    return None


def _cast(formula: Formula, like: Tensor, /, dtype: Any = None, device: Any = None, **options: Any) -> Outcome:
    is_in_place = device in (None, formula.input.device) and options.get("layout") in (None, torch.strided)
    if is_in_place and dtype in _FLOATS and dtype != like.dtype and not options.get("pin_memory"):
        return formula, like.to(dtype, memory_format=options.get("memory_format") or torch.preserve_format)
    return None


def _reshape(operator: Any, formula: Formula, layout: Tensor, *arguments: Any) -> Outcome:
    result = operator(layout, *arguments)
    if result.shape == layout.shape:
        return formula, result
    if formula.axis != layout.dim() - 1 or result.shape[-1:] != layout.shape[-1:]:
        return None
    rows = result.shape[:-1]
    return formula.on_rows(lambda x: x.reshape(*rows, x.shape[-1]))._replace(axis=len(rows)), result


def _permute(formula: Formula, layout: Tensor, dims: Sequence[int]) -> Outcome:
    result, order = layout.permute(list(dims)), [dim % layout.dim() for dim in dims]
    return formula.on_rows(lambda x: x.permute(order))._replace(axis=order.index(formula.axis)), result


def _transpose(formula: Formula, layout: Tensor, first: int = 0, second: int = -1) -> Outcome:
    layout.transpose(first, second)  # for its errors
    order = list(range(layout.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(formula, layout, order)


def _slice(
    formula: Formula, layout: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Outcome:
    result, part = aten.slice(layout, dim, start, end, step), slice(start, end, step)
    if result.shape == layout.shape:
        return formula, result
    if dim % layout.dim() != formula.axis:
        return formula.on_rows(lambda x: aten.slice(x, dim, start, end, step)), result
    return formula.edited(lambda x, weight, bias: (x, weight[part], None if bias is None else bias[part])), result


def _select(formula: Formula, layout: Tensor, dim: int, index: int) -> Outcome:
    result, axis = layout.select(dim, index), formula.axis
    if (dim := dim % layout.dim()) == axis:
        return None
    return formula.on_rows(lambda x: x.select(dim, index))._replace(axis=axis - (dim < axis)), result


def _index(formula: Formula, layout: Tensor, indices: Sequence[Any]) -> Outcome:
    is_mask = [index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices]
    indexed = sum(index.dim() if masks else 1 for index, masks in zip(indices, is_mask))
    if formula.axis != layout.dim() - 1 or indexed > formula.axis:
        return None
    rows = layout.shape[:-1]
    picked = aten.index(torch.arange(rows.numel(), device=formula.input.device).view(rows), indices)
    formula = formula.on_rows(lambda x: x.reshape(-1, x.shape[-1])[picked].view(*picked.shape, x.shape[-1]))
    return formula._replace(axis=picked.dim()), layout.new_empty((*picked.shape, layout.shape[-1]))


def _multiply(formula: Formula, layout: Tensor, factor: Any) -> Outcome:
    if not isinstance(factor, int | float) or not 0 < abs(factor) < math.inf:
        return None
    if formula.cap is None:
        return formula._replace(scale=formula.scale * factor), layout.clone()
    return formula._replace(cap=formula.cap * factor), layout.clone()


def _divide(formula: Formula, layout: Tensor, divisor: Any) -> Outcome:
    return _multiply(formula, layout, 1 / divisor) if isinstance(divisor, int | float) and divisor else None


def _tanh(formula: Formula, layout: Tensor) -> Outcome:
    return (formula._replace(cap=1.0), layout.clone()) if formula.cap is None else None


def _add_bias(formula: Formula, layout: Tensor, other: Any, alpha: Any = 1) -> Outcome:
    if not (
        type(other) in PLAIN_TYPES
        and other.layout == torch.strided
        and other.dtype in _FLOATS
        and other.device == formula.input.device
        and 0 < other.dim() <= layout.dim() == formula.axis + 1
        and other.numel() == other.shape[-1] == layout.shape[-1] > 0
        and formula.cap is None
    ):
        return None
    factor = alpha / formula.scale

    def add(input: Tensor, weight: Tensor, bias: Tensor | None) -> Operands:
        term = other.reshape(-1) * factor
        return input, weight, (term if bias is None else bias + term).to(weight.dtype)

    formula = formula.edited(add)._replace(witnesses=(*formula.witnesses, Witness(other)))
    return formula, layout.to(torch.promote_types(layout.dtype, other.dtype), copy=True)


_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default, aten.unsqueeze.default)
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
RULES: dict[Any, Callable[..., Outcome]] = {
    **{operator: functools.partial(_reshape, operator) for operator in (*_RESHAPES, *_SQUEEZES)},
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.clone.default: _clone,
    aten._to_copy.default: _cast,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: lambda formula, layout: _transpose(formula, layout) if layout.dim() <= 2 else None,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.index.Tensor: _index,
    aten.mul.Tensor: _multiply,
    aten.div.Tensor: _divide,
    aten.tanh.default: _tanh,
    aten.add.Tensor: _add_bias,
}
