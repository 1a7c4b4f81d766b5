"""The MLP as an operation, on (x, gate, up, down, their three biases) and (form, activation, transposed)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.mlp import passes, twin
from apex._ops.mlp.checks import check_activation, check_tensors
from apex._runtime.autograd import gradients_through
from apex._runtime.operands import follow_autocast, wanted_among
from apex._runtime.operation import Operation, Results, Route
from apex._runtime.precision import autocast_dtype, autocast_off
from apex._runtime.torch_private import holds_its_values, is_plain_eager, materialised


class Mlp(Operation):
    """`checks.FORMS` says which places a form leaves empty. `transposed` says that weights are (in, out).

    Its results are y and the pre-activations, as one matrix or two. Backward recomputes the hidden activation.
    """

    name, tensors, differentiable = "mlp", 7, 7
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        rows = torch.cat((x[:4], x[:4].flip(1)))
        return (
            x,
            rows / 4,
            rows.cos() / 4,
            rows.sin().t(),
            x[0, :8] + 1,
            x[1, :8] + 1,
            x[2] + 1,
            "separate",
            "silu",
            False,
        )

    def outputs(self, arguments: tuple[Any, ...], route: Route | None = None) -> Any:
        """Autocast acts before the node, as it does for `F.linear`, so the smaller copies are what is kept."""
        if not isinstance(arguments[0], Tensor):
            raise TypeError(f"input is of type {type(arguments[0]).__name__}, but must be a tensor.")
        if autocast_dtype(arguments[0]) is not None:
            arguments = tuple([follow_autocast(a) if isinstance(a, Tensor) else a for a in arguments])
        return Operation.outputs(self, arguments, route)

    def check(self, x: Tensor, *others: Any) -> tuple[str, str, bool]:
        form, activation, transposed = others[6:]
        check_activation(activation)
        check_tensors(x, others[:3], others[3:6], form, bool(transposed))
        return form, activation, bool(transposed)

    def suits_kernels(self, *arguments: Any) -> bool:
        return all(tensor is None or tensor.numel() > 0 for tensor in arguments[:4])

    def is_lean(self, *arguments: Any) -> bool:
        return self.suits_kernels(*arguments) and all(t is None or t.layout is torch.strided for t in arguments[:7])

    def twin(self, x: Tensor, *others: Any) -> Tensor:
        form, activation, transposed = others[6:]
        *before, down = [(weight, bias) for weight, bias in zip(others[:3], others[3:6]) if weight is not None]
        first = twin.project(x, *before[0], transposed)
        second = twin.project(x, *before[1], transposed) if form == "separate" else None
        return twin.project(twin.hidden_of(first, second, form, activation), *down, transposed)

    def forward(
        self,
        x: Tensor,
        gate: Tensor | None,
        up: Tensor | None,
        down: Tensor,
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        form: str,
        activation: str,
        transposed: bool,
    ) -> Results:
        tensors = x, gate, up, down, gate_bias, up_bias, down_bias
        import apex._kernels.elementwise.mlp as kernels

        return passes.forward(kernels, *tensors, form, activation, transposed)

    def forward_shapes(self, x: Tensor, gate: Any, up: Any, down: Tensor, *others: Any) -> Results:
        form, _, transposed = others[3:]
        outputs = 1 if transposed else 0
        shape = math.prod(x.shape[:-1]), (up if gate is None else gate).shape[outputs]
        y = x.new_empty((*x.shape[:-1], down.shape[outputs]))
        return y, x.new_empty(shape), x.new_empty(shape) if form == "separate" else None

    def forward_twin(self, *arguments: Any) -> Results:
        return passes.forward(twin, *arguments)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        gate: Tensor | None,
        up: Tensor | None,
        down: Tensor,
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        first: Tensor,
        second: Tensor | None,
        form: str,
        activation: str,
        transposed: bool,
        wanted: Sequence[bool],
    ) -> Results:
        wanted = wanted_among((x, gate, up, down, gate_bias, up_bias, down_bias), wanted)
        kept = x, gate, up, down, first, second
        import apex._kernels.elementwise.mlp as kernels

        found = passes.backward(kernels, False, dy, *kept, form, activation, transposed, wanted)
        # The results of an operator may not share memory.
        return *found[:4], *[None if dbias is None else dbias.clone() for dbias in found[4:]]

    def backward_once(self, dy: Tensor, *others: Any) -> Results:
        import apex._kernels.elementwise.mlp as kernels

        return passes.backward(kernels, True, dy, *others[:4], *others[7:])

    def backward_shapes(self, dy: Tensor, *others: Any) -> Results:
        wanted = wanted_among(others[:7], others[-1])
        return [_empty_gradient(place, others[place]) if wants else None for place, wants in enumerate(wanted)]

    def backward_twin(self, dy: Tensor, *others: Any) -> Results:
        dy, tensors, options = materialised(dy), others[:7], others[9:]
        with autocast_off(dy):
            if torch.is_grad_enabled() or not (is_plain_eager() and holds_its_values(dy)):
                return gradients_through(lambda *given: self.twin(*given, *options), tensors, dy)
            wanted = tuple([tensor is not None and tensor.requires_grad for tensor in tensors])
            return passes.backward(twin, False, dy, *others[:4], *others[7:], *[wanted])


MLP = Mlp()


def _empty_gradient(place: int, tensor: Tensor) -> Tensor:
    if 1 <= place <= 3 and passes.is_by_column(tensor):
        return tensor.new_empty(tensor.shape[::-1]).t()
    return tensor.new_empty(tensor.shape)
