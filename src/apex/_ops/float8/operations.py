"""The 8-bit layers as operations. Their last options are what the caller's state implies: see `circumstances`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.float8 import casts, memory, passes
from apex._ops.float8.checks import check_layers
from apex._ops.float8.memory import NO_CAST, cast_for_backward, cast_to_refresh, guesses_for, note_refreshed
from apex._ops.float8.passes import present
from apex._ops.float8.products import MULTIPLE
from apex._ops.float8.twin import RoundedProduct
from apex._ops.mlp import check_activation, hidden_of
from apex._runtime.operands import operand_dtype, wanted_among
from apex._runtime.operation import Operation, Results
from apex._runtime.precision import autocast_dtype, autocast_off
from apex._runtime.replay import replayed
from apex._runtime.torch_private import is_plainly_compiled

# The GPU's sums err by 10⁻³, which can tip the next rounding, and each of those is a sixteenth or an eighth.
_TOLERANCE = 0.03


def circumstances(x: Tensor, weights: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Autocast's dtype; whether backward needs the input; and whether this is eager code, which may keep casts."""
    keeps_input = torch.is_grad_enabled() and any(w is not None and w.requires_grad for w in weights)
    if is_plainly_compiled():
        memory.prepare(x.device)
    return autocast_dtype(x), keeps_input, not torch.compiler.is_compiling()


class Float8Linears(Operation):
    """On (x, one to three weights, their biases), which share the cast of x and one scale for the weights."""

    name, tensors, differentiable, shown, flowing, is_opaque = "float8_linears", 7, 7, 3, 3, True
    tolerance = _TOLERANCE

    def example(self, x: Tensor) -> tuple[Any, ...]:
        x, weight = _example(x)
        return x, weight, weight.cos(), None, weight[0, :16], weight[1, :16], None, False, *_of_an_example(x)

    def check(self, x: Tensor, *others: Any) -> tuple[Any, ...]:
        by_row, autocast, keeps_input, is_eager = others[6:]
        check_layers(x, others[:3], others[3:6], x.shape[-1] if x.dim() else None)
        return bool(by_row), operand_dtype(x, autocast), x.dtype, keeps_input, is_eager

    def twin(self, x: Tensor, *others: Any) -> Results:
        weights, by_row, dtype = present(others[:3]), others[6], others[7]
        with autocast_off(x):
            joined = _product(x, torch.cat(weights), by_row).split([weight.shape[0] for weight in weights], -1)
            outputs = [_with_bias(y, bias, dtype).contiguous() for y, bias in zip(joined, others[3:6])]
        return *outputs, *[None] * (3 - len(outputs))

    def forward(
        self,
        x: Tensor,
        first: Tensor,
        second: Tensor | None,
        third: Tensor | None,
        first_bias: Tensor | None,
        second_bias: Tensor | None,
        third_bias: Tensor | None,
        by_row: bool,
        dtype: torch.dtype,
        x_dtype: torch.dtype,
        keeps_input: bool,
        is_eager: bool,
    ) -> Results:
        tensors = x, first, second, third, first_bias, second_bias, third_bias
        kept = cast_to_refresh((first, second, third), keeps_input) if is_eager and not by_row else NO_CAST
        results = _on_kernels(passes.linear_forward)(guesses_for(first), *tensors, *kept, by_row, dtype, keeps_input)
        note_refreshed(first, kept, results[-1])
        return results

    def forward_twin(self, *arguments: Any) -> Results:
        by_row, dtype, _, keeps_input, _ = arguments[7:]
        return passes.linear_forward(casts, None, *arguments[:7], *NO_CAST, by_row, dtype, keeps_input)

    def forward_shapes(self, x: Tensor, *others: Any) -> Results:
        by_row, dtype, _, keeps_input, _ = others[6:]
        outputs = [w if w is None else x.new_empty((*x.shape[:-1], w.shape[0]), dtype=dtype) for w in others[:3]]
        return *outputs, *_empty_turned(x, by_row, keeps_input)

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return *results[3:], *tensors[1:]

    def backward(
        self,
        first_grad: Tensor | None,
        second_grad: Tensor | None,
        third_grad: Tensor | None,
        turned: Tensor | None,
        scale: Tensor | None,
        first: Tensor,
        second: Tensor | None,
        third: Tensor | None,
        first_bias: Tensor | None,
        second_bias: Tensor | None,
        third_bias: Tensor | None,
        by_row: bool,
        dtype: torch.dtype,
        x_dtype: torch.dtype,
        keeps_input: bool,
        is_eager: bool,
        wanted: Sequence[bool],
    ) -> Results:
        weights, biases = (first, second, third), (first_bias, second_bias, third_bias)
        tensors = first_grad, second_grad, third_grad, turned, scale, *weights, *biases
        kept, wanted = cast_for_backward(first, scale) if is_eager else NO_CAST, _reached(tensors, wanted)
        found = _on_kernels(passes.linear_backward)(guesses_for(first), *tensors, *kept, by_row, x_dtype, wanted)
        return _apart(found, is_eager, second)

    def backward_twin(self, *arguments: Any) -> Results:
        _refuse_second_derivative()
        by_row, _, x_dtype, _, is_eager, wanted = arguments[11:]
        options = by_row, x_dtype, _reached(arguments, wanted)
        found = passes.linear_backward(casts, None, *arguments[:11], *NO_CAST, *options)
        return _apart(found, is_eager, arguments[6])

    def backward_shapes(self, *arguments: Any) -> Results:
        grad, wanted = present(arguments[:3])[0], _reached(arguments, arguments[-1])
        return _empty_gradients(grad, arguments[5:11], arguments[13], wanted)


class Float8Mlp(Operation):
    """On (x, one or two weights, the weight of down, the first layer's bias, down's). Two weights act as one joined."""

    name, tensors, differentiable, is_opaque, tolerance = "float8_mlp", 6, 6, True, _TOLERANCE

    def example(self, x: Tensor) -> tuple[Any, ...]:
        x, weight = _example(x)
        tensors = x, weight, weight.cos() / 4, weight.sin().t(), weight[0, :32], weight[1]
        return *tensors, "gate_first", "silu", *_of_an_example(x)

    def check(self, x: Tensor, first: Tensor, second: Any, down: Tensor, *others: Any) -> tuple[Any, ...]:
        bias, down_bias, form, activation, autocast, keeps_input, is_eager = others
        check_activation(activation)
        check_layers(x, (first, second), (None, None), x.shape[-1] if x.dim() else None)
        width = sum([weight.shape[0] for weight in present((first, second))])
        check_layers(x, (down,), (down_bias,), width if form == "plain" else width // 2)
        if bias is not None and bias.shape != (width,):
            raise RuntimeError(f"the first bias has shape {tuple(bias.shape)}, but its layer has {width} outputs.")
        return form, activation, operand_dtype(x, autocast), x.dtype, keeps_input, is_eager

    def twin(self, x: Tensor, first: Tensor, second: Any, down: Tensor, *others: Any) -> Tensor:
        bias, down_bias, form, activation, dtype = others[:5]
        with autocast_off(x):
            before = _with_bias(_product(x, torch.cat(present((first, second))), False), bias, dtype)
            hidden = hidden_of(before.float(), None, form, activation)
            return _with_bias(_product(hidden, down, False), down_bias, dtype)

    def forward(
        self,
        x: Tensor,
        first: Tensor,
        second: Tensor | None,
        down: Tensor,
        bias: Tensor | None,
        down_bias: Tensor | None,
        form: str,
        activation: str,
        dtype: torch.dtype,
        x_dtype: torch.dtype,
        keeps_input: bool,
        is_eager: bool,
    ) -> Results:
        tensors, options = (x, first, second, down, bias, down_bias), (form, activation, dtype, keeps_input)
        kept = [cast_to_refresh(layer, keeps_input) if is_eager else NO_CAST for layer in ((first, second), (down,))]
        results = _on_kernels(passes.mlp_forward)(guesses_for(first), *tensors, *kept[0], *kept[1], *options)
        for weight, cast in zip((first, down), kept):
            note_refreshed(weight, cast, results[-1])
        return results

    def forward_twin(self, *arguments: Any) -> Results:
        form, activation, dtype, _, keeps_input, _ = arguments[6:]
        return passes.mlp_forward(casts, None, *arguments[:6], *NO_CAST, *NO_CAST, form, activation, dtype, keeps_input)

    def forward_shapes(self, x: Tensor, first: Tensor, second: Any, down: Tensor, *others: Any) -> Results:
        dtype, _, keeps_input, _ = others[4:]
        width = sum([weight.shape[0] for weight in present((first, second))])
        y, before = (x.new_empty(s, dtype=dtype) for s in ((*x.shape[:-1], down.shape[0]), (_rows(x), width)))
        return y, *_empty_turned(x, False, keeps_input), before, x.new_empty((), dtype=torch.float32)

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        return *results[1:], *tensors[1:]

    def backward(
        self,
        grad: Tensor,
        turned: Tensor | None,
        scale: Tensor | None,
        before: Tensor,
        hidden_scale: Tensor,
        first: Tensor,
        second: Tensor | None,
        down: Tensor,
        bias: Tensor | None,
        down_bias: Tensor | None,
        form: str,
        activation: str,
        dtype: torch.dtype,
        x_dtype: torch.dtype,
        keeps_input: bool,
        is_eager: bool,
        wanted: Sequence[bool],
    ) -> Results:
        tensors = grad, turned, scale, before, hidden_scale, first, second, down, bias, down_bias
        kept = [cast_for_backward(weight, hidden_scale) if is_eager else NO_CAST for weight in (first, down)]
        options = form, activation, x_dtype, _of_x_and(tensors[5:], wanted)
        found = _on_kernels(passes.mlp_backward)(guesses_for(first), *tensors, *kept[0], *kept[1], *options)
        return _apart(found, is_eager, second)

    def backward_twin(self, *arguments: Any) -> Results:
        _refuse_second_derivative()
        form, activation, _, x_dtype, _, is_eager, wanted = arguments[10:]
        options = form, activation, x_dtype, _of_x_and(arguments[5:10], wanted)
        found = passes.mlp_backward(casts, None, *arguments[:10], *NO_CAST, *NO_CAST, *options)
        return _apart(found, is_eager, arguments[6])

    def backward_shapes(self, grad: Tensor, *others: Any) -> Results:
        return _empty_gradients(grad, others[4:9], others[12], _of_x_and(others[4:9], others[-1]))


FLOAT8_LINEARS, FLOAT8_MLP = Float8Linears(), Float8Mlp()


@functools.cache
def _on_kernels(function: Callable[..., Results]) -> Callable[..., Results]:
    import apex._kernels.float8.casts as kernels

    return replayed(functools.partial(function, kernels))


def _example(x: Tensor) -> tuple[Tensor, Tensor]:
    x = torch.cat((x, x.flip(1)), 1)
    return x, torch.cat([x[:4].roll(shift, 1) for shift in range(4)]).flip(0) * x.shape[1] ** -0.5


def _of_an_example(x: Tensor) -> tuple[Any, ...]:
    return circumstances(x, ())[0], True, False


def _product(x: Tensor, weight: Tensor, by_row: bool) -> Tensor:
    return RoundedProduct.apply(x.reshape(_rows(x), x.shape[-1]), weight, by_row, False).view(
        *x.shape[:-1], len(weight)
    )


def _with_bias(y: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (y if bias is None else y + bias).to(dtype)


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _of_x_and(parameters: Sequence[Any], wanted: Sequence[bool]) -> tuple[bool, ...]:
    return wanted[0], *wanted_among(parameters, wanted[1:])


def _reached(arguments: Sequence[Any], wanted: Sequence[bool]) -> tuple[bool, ...]:
    """A layer whose output has no gradient gets none."""
    return _of_x_and([None if grad is None else p for grad, p in zip([*arguments[:3]] * 2, arguments[5:11])], wanted)


def _apart(gradients: Results, is_eager: bool, second: Tensor | None) -> Results:
    """Those of joined weights share memory, which the results of an operator may not."""
    if is_eager or second is None:
        return gradients
    return gradients[0], *[None if gradient is None else gradient.clone() for gradient in gradients[1:]]


def _empty_turned(x: Tensor, by_row: bool, exists: bool) -> Results:
    features, pitch = x.shape[-1], (_rows(x) + MULTIPLE - 1) // MULTIPLE * MULTIPLE
    values = x.new_empty((features, pitch), dtype=torch.uint8)
    return (values, x.new_empty((features, 1) if by_row else (), dtype=torch.float32)) if exists else (None, None)


def _empty_gradients(grad: Tensor, parameters: Sequence[Any], x_dtype: torch.dtype, wanted: Sequence[bool]) -> Results:
    dx = grad.new_empty((*grad.shape[:-1], parameters[0].shape[1]), dtype=x_dtype) if wanted[0] else None
    return dx, *[p.new_empty(p.shape) if wants else None for p, wants in zip(parameters, wanted[1:])]


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "an fp8 layer keeps its input only in 8 bits, so its backward cannot be differentiated "
            "(create_graph=True). Use 16 bits for this layer, or torch.func.grad."
        )
