"""The dense stack as operations, on 2-D input of the weights' dtype."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops.dense.passes import stack_backward, stack_forward
from apex._ops.dense.stack import stack_of
from apex._ops.dense.twin import dense_stack_torch, stack_gradients_torch
from apex._runtime.operation import Operation, Results

SMALL = 2**24  # activations of the widest layer. With fewer, fusing saves less than a node in Python costs


class DenseStack(Operation):
    """From x, all weights, all biases and all activations: y, the later layers' inputs, and what activations keep.

    All layers are one node of the graph, which is most of what keeps the host ahead of the GPU. Compiled code has no
    need of that, and takes one `DenseLayer` after another.
    """

    name, has_operators, is_twin_told_wanted = "dense_stack", False, True
    is_replayed = True  # forward launches no kernel, so its route also serves operands that were then cast or padded

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.tensors = self.differentiable = 1 + 2 * depth
        super().__init__()

    def check(self, x: Tensor, *others: Any) -> tuple[Any, ...]:
        stack_of(others[: -self.depth], others[-self.depth :]).check(x)
        return others[-self.depth :]

    def suits_kernels(self, *arguments: Any) -> bool:
        return all(tensor.numel() > 0 for tensor in arguments[: 1 + self.depth])

    def is_small(self, x: Tensor, *others: Any) -> bool:
        return x.numel() // x.shape[-1] * max(len(weight) for weight in others[: self.depth]) < SMALL

    def twin(self, x: Tensor, *others: Any) -> Tensor:
        return dense_stack_torch(x, stack_of(others[: -self.depth], others[-self.depth :]))

    def forward(self, x: Tensor, *others: Any) -> Results:
        y, hidden, kept = stack_forward(x, stack_of(others[: -self.depth], others[-self.depth :]), True)
        return y, *hidden, *kept

    def backward(self, dy: Tensor, *others: Any) -> Results:
        end = -1 - self.depth
        return stack_backward(dy, others[:end], others[end:-1], others[-1], True)

    def backward_twin(self, dy: Tensor, *others: Any) -> Results:
        end = -1 - self.depth
        if torch.is_grad_enabled():
            return stack_gradients_torch(dy, others[: self.tensors], others[end:-1])
        return stack_backward(dy, others[:end], others[end:-1], others[-1], False)


stack_of_depth = functools.cache(DenseStack)


class DenseLayer(DenseStack):
    """A stack of one layer, whose fixed arguments can be an operator's."""

    name, has_operators = "dense_layer", True

    def example(self, x: Tensor) -> tuple[Any, ...]:
        return x, x.flip(1) / 8, x[:, 0], "gelu"

    def gains_when_compiled(self, *arguments: Any) -> bool:
        return False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Results:
        return super().forward(x, weight, bias, activation)

    def forward_shapes(self, x: Tensor, weight: Tensor, bias: Any, activation: str) -> Results:
        y = x.new_empty((x.shape[0], weight.shape[0]))
        return y, None if activation == "none" else torch.empty_like(y) if activation == "gelu" else y

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kept: Tensor | None,
        activation: str,
        wanted: Sequence[bool],
    ) -> Results:
        return super().backward(dy, x, weight, bias, kept, activation, wanted)

    def backward_shapes(self, dy: Tensor, x: Tensor, weight: Tensor, *others: Any) -> Results:
        shapes = (x.shape, weight.shape, weight.shape[:1])
        return [dy.new_empty(shape) if wants else None for shape, wants in zip(shapes, others[-1])]


DENSE_LAYER = DenseLayer(1)
