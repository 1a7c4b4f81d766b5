"""The passes of the 8-bit layers, without autograd. `casts` is the kernels or their twins.

cuBLAS takes both operands with the summed dimension last, so each tensor is needed as it is and turned. Backward keeps
only the turned input, and turns the weights itself: keeping them would cost more memory than the activations save.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.float8.memory import NO_CAST
from apex._ops.float8.products import Scaled, format_for, product
from apex._ops.mlp.passes import as_rows, is_by_column


class Slot(enum.IntEnum):
    """The place of a tensor's guess."""

    INPUT, WEIGHT, GRADIENT, HIDDEN, DOWN, BEFORE_HIDDEN = range(6)


class Cast(NamedTuple):
    plain: Scaled
    turned: Scaled
    sums: Any

    @classmethod
    def of(cls, found: Sequence[Any]) -> "Cast":
        return cls(Scaled(*found[:2]), Scaled(*found[2:4]), found[4])


class Caster(NamedTuple):
    casts: Any
    guesses: Tensor | None
    by_row: bool = False

    def cast(self, parts: Sequence[Tensor], dim: int, slot: Slot, wanted: Any, earlier: Any = NO_CAST) -> Cast:
        format = format_for(parts[0].device, slot is Slot.GRADIENT and not self.by_row)
        if self.by_row:
            return Cast.of(self.casts.cast_by_row(*parts, format.dtype, wanted))
        return Cast.of(self.casts.cast_by_tensor(parts, dim, format, wanted, self.guess(slot), earlier))

    def guess(self, slot: Slot) -> tuple[Any, int]:
        return self.guesses, int(slot)

    def weights(self, weights: Sequence[Tensor], slot: Slot, kept: Sequence[Any], turned: bool) -> Scaled:
        """As one matrix, with their rows one below the other; or that turned."""
        if turned and kept[0] is not None:
            return Scaled(*kept[1:])
        if kept[0] is None and all(map(is_by_column, weights)):  # as they lie in memory, which spares a copy
            weights, dim, turned = [weight.t() for weight in weights], 1, not turned
        else:
            dim = 0
        found = self.cast(weights, dim, slot, (not turned, turned, False), kept)
        return found.turned if turned else found.plain


def linear_forward(casts: Any, guesses: Any, x: Tensor, *others: Any) -> Sequence[Any]:
    """The three outputs, then the turned input and its scale."""
    weights, biases, kept, (by_row, dtype, keeps_input) = present(others[:3]), others[3:6], others[6:9], others[9:]
    caster = Caster(casts, guesses, by_row)
    rows = caster.cast([as_rows(x)], 0, Slot.INPUT, (True, keeps_input, False))
    joined = caster.weights(weights, Slot.WEIGHT, kept, False)
    parts = [Scaled(part, joined.scale) for part in _split(joined.values, weights)]
    outputs = [_shaped(product(rows.plain, part, dtype, bias, True), x) for part, bias in zip(parts, biases)]
    return *_three(outputs), *_kept_of(rows)


def linear_backward(casts: Any, guesses: Any, *others: Any) -> Sequence[Any]:
    """The `wanted` gradients of x, the weights and the biases. Those of a kind share their memory."""
    given, turned, weights, biases = others[:3], Scaled(*others[3:5]), present(others[5:8]), others[8:11]
    kept, (by_row, x_dtype, wanted) = others[11:14], others[14:]
    some, caster = present(given)[0], Caster(casts, guesses, by_row)
    grads = [some.new_zeros((*some.shape[:-1], w.shape[0])) if g is None else g for g, w in zip(given, weights)]
    kinds = wanted[0], any(wanted[1:4]), any(wanted[4:])
    dy = caster.cast(list(map(as_rows, grads)), 1, Slot.GRADIENT, kinds)
    dx, dweights = _gradients(caster, dy, turned, weights, kept, x_dtype, kinds)
    dbiases = _three(_split(dy.sums.to(present(biases)[0].dtype), weights) if kinds[2] else ())
    found = None if dx is None else _shaped(dx, some), *_three(dweights), *dbiases
    return [gradient if wants else None for gradient, wants in zip(found, wanted)]


def mlp_forward(casts: Any, guesses: Any, x: Tensor, *others: Any) -> Sequence[Any]:
    """The output; the turned input and its scale; the pre-activations; and the scale of the hidden activation."""
    weights, (down, bias, down_bias), kept = present(others[:2]), others[2:5], others[5:11]
    (form, activation, dtype, keeps_input), caster = others[11:], Caster(casts, guesses)
    rows = caster.cast([as_rows(x)], 0, Slot.INPUT, (True, keeps_input, False))
    first = product(rows.plain, caster.weights(weights, Slot.WEIGHT, kept[:3], False), dtype, bias, True)
    format = format_for(x.device, False)
    hidden = Scaled(*casts.cast_hidden(first, form, activation, format, caster.guess(Slot.HIDDEN)))
    y = product(hidden, caster.weights([down], Slot.DOWN, kept[3:], False), dtype, down_bias, True)
    return _shaped(y, x), *_kept_of(rows), first, hidden.scale


def mlp_backward(casts: Any, guesses: Any, grad: Tensor, *others: Any) -> Sequence[Any]:
    """The `wanted` gradients of x, the three weights and the two biases. The first two weights' share their memory."""
    turned, (first, hidden_scale), weights = Scaled(*others[:2]), others[2:4], present(others[4:6])
    (down, bias, down_bias), kept, (form, activation, x_dtype, wanted) = others[6:9], others[9:15], others[15:]
    caster, kinds, device = Caster(casts, guesses), (wanted[0], any(wanted[1:3]), wanted[4]), grad.device
    dy = caster.cast([as_rows(grad)], 0, Slot.GRADIENT, (True, wanted[3], wanted[5]))
    hidden, found = casts.cast_before_hidden(
        product(dy.plain, caster.weights([down], Slot.DOWN, kept[3:], True), first.dtype),
        *(first.contiguous(), form, activation, format_for(device, False).dtype if wanted[3] else None, hidden_scale),
        *(format_for(device, True), kinds, caster.guess(Slot.BEFORE_HIDDEN)),
    )
    ddown = product(dy.turned, Scaled(hidden, hidden_scale), down.dtype) if wanted[3] else None
    ddown_bias = dy.sums.to(down_bias.dtype) if wanted[5] else None
    dx, dweights = _gradients(caster, dfirst := Cast.of(found), turned, weights, kept[:3], x_dtype, kinds)
    dbias = dfirst.sums.to(bias.dtype) if wanted[4] else None
    gradients = None if dx is None else _shaped(dx, grad), *_three(dweights)[:2], ddown, dbias, ddown_bias
    return [gradient if wants else None for gradient, wants in zip(gradients, wanted)]


def present(tensors: Sequence[Any]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _gradients(
    caster: Caster, dy: Cast, x: Scaled, weights: Any, kept: Any, x_dtype: torch.dtype, wanted: Any
) -> tuple[Any, Sequence[Tensor]]:
    """Of the input and of the weights."""
    # A hook may have given back what was kept at other strides.
    x = Scaled(x.values.contiguous().view(format_for(x.scale.device, False).dtype), x.scale) if wanted[1] else x
    dweights = _split(product(dy.turned, x, weights[0].dtype), weights) if wanted[1] else ()
    return product(dy.plain, caster.weights(weights, Slot.WEIGHT, kept, True), x_dtype) if wanted[0] else None, dweights


def _kept_of(x: Cast) -> Sequence[Any]:
    """As bytes, since hooks and checks that see saved tensors may use operators that 8-bit floats lack."""
    return (None, None) if x.turned.values is None else (x.turned.values.view(torch.uint8), x.turned.scale)


def _split(joined: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return joined.split_with_sizes([weight.shape[0] for weight in weights]) if len(weights) > 1 else (joined,)


def _three(tensors: Sequence[Tensor]) -> list[Any]:
    return [*tensors, None, None, None][:3]


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    """Detached, because the caller could not change a view in place."""
    return rows if like.dim() == 2 else rows.view(*like.shape[:-1], rows.shape[1]).detach()
