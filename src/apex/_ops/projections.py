"""Three linear layers on one input, such as attention's q, k and v, as one autograd node.

The products add up the input's gradient as they go, where autograd would take two more passes over it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._ops.weight_gradient import weight_gradient
from apex._runtime.autograd import gradients_through
from apex._runtime.operands import follow_autocast
from apex._runtime.operation import Operation, Results
from apex._runtime.precision import autocast_dtype, autocast_off


class Projections(Operation):
    """On (x, three weights, their biases). A compiler does as well by itself."""

    name, tensors, differentiable, shown, flowing, has_operators = "projections", 7, 7, 3, 3, False
    is_replayed = True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        weight = x[:4].repeat(2, 1) / 4
        return x, weight, weight[:2].cos(), weight.sin(), x[0, :8] + 1, None, x[1, :8] + 1

    def check(self, *tensors: Any) -> tuple[Any, ...]:
        """PyTorch's products make the checks."""
        return ()

    def suits_kernels(self, *tensors: Any) -> bool:
        return all(tensor.numel() > 0 for tensor in tensors[:4])

    def twin(self, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        return tuple([F.linear(x, weight, bias) for weight, bias in zip(others[:3], others[3:])])

    def forward(self, x: Tensor, *others: Any) -> Results:
        # Detached, because the caller could not change a view in place.
        return [y.detach() for y in self.twin(x, *others)]

    def backward(self, *arguments: Any) -> Results:
        import apex._kernels.elementwise.activation_backward as kernels

        grads, x, weights, wanted = arguments[:3], arguments[3], arguments[4:7], arguments[-1]
        rows = x.reshape(-1, x.shape[-1])
        dweights: list[Tensor | None] = [None] * 3
        has_biases = [wants and bias is not None for wants, bias in zip(wanted[4:], arguments[7:10])]
        sums = kernels.ActivationBackward(rows, _widths(weights)) if any(has_biases) else None
        dx: Any = None
        for index, (grad, weight) in enumerate(zip(grads, weights)):
            if grad is None:
                has_biases[index] = False
                continue
            grad = grad.reshape(len(rows), -1)
            if sums and has_biases[index]:
                grad = sums.through(index, grad, None, "none", True)
            if wanted[0]:
                dx = torch.mm(grad, weight) if dx is None else dx.addmm_(grad, weight)
            if wanted[1 + index]:
                dweights[index] = weight_gradient(rows, grad)
        biases = (
            [total if has else None for total, has in zip(sums.bias_gradients(), has_biases)] if sums else [None] * 3
        )
        return None if dx is None else dx.view(x.shape), *dweights, *biases

    def backward_twin(self, *arguments: Any) -> Results:
        with autocast_off(arguments[3]):
            return gradients_through(self.twin, arguments[3:], arguments[:3])


PROJECTIONS = Projections()


def projections(*tensors: Any) -> Sequence[Tensor]:
    """Autocast acts before the node, as it does for `F.linear`, but rounds the input only once."""
    if autocast_dtype(tensors[0]) is not None:
        tensors = tuple([None if tensor is None else follow_autocast(tensor) for tensor in tensors])
    return PROJECTIONS.outputs(tensors)


def _widths(weights: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([len(weight) for weight in weights])
