"""The MLP, as a module, a function and an autograd Function."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex._ops.dense import backward_from_context, dense_stack, forward_into_context
from apex._runtime.autograd import GatedFunction
from apex.mlp._codes import ACTIVATIONS, coded_stack

__all__ = ["MLP", "MlpFunction", "mlp_function"]


def mlp_function(bias: int, activation: int, *args: Tensor) -> Tensor:
    """`args` are the input, all weights, then all biases if `bias`. `activation`: 0 none, 1 ReLU, 2 sigmoid."""
    stack = coded_stack(bias, activation, args[1:])
    return dense_stack(args[0], stack)


class MlpFunction(GatedFunction):
    """`apply` is `mlp_function`. `forward` and `backward` can also be called from another Function, with its `ctx`."""

    operation = staticmethod(mlp_function)

    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        stack = coded_stack(bias, activation, args[1:])
        ctx.tensor_count = len(args)
        return forward_into_context(ctx, args[0], stack)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return None, None, *backward_from_context(ctx, grad_output)[: ctx.tensor_count]


class MLP(nn.Module):
    """h ← activation(h·weight_iᵀ + bias_i) for each layer i. The last layer has the activation too.

    `mlp_sizes` are the input's width and then each layer's. `activation` is "none", "relu" or "sigmoid".
    `relu=True`, or True as `activation`, is an older spelling of "relu", and False of "none".
    """

    def __init__(
        self, mlp_sizes: Sequence[int], bias: bool = True, activation: str | bool = "relu", *, relu: bool | None = None
    ) -> None:
        super().__init__()
        if relu is not None:
            if activation != "relu":
                raise TypeError(f"both activation={activation!r} and relu={relu!r} were given. Pass only activation.")
            activation = bool(relu)
        if isinstance(activation, bool):
            activation = "relu" if activation else "none"
        if activation not in ACTIVATIONS:
            raise TypeError(f"activation is {activation!r}, but it must be 'none', 'relu' or 'sigmoid'.")
        if len(mlp_sizes) < 2:
            raise ValueError(f"mlp_sizes is {mlp_sizes}, but it needs the input's width and at least one layer's.")
        self.mlp_sizes = list(mlp_sizes)
        self.num_layers = len(mlp_sizes) - 1
        self.bias = 1 if bias else 0
        self.activation = ACTIVATIONS.index(activation)
        for i, (fan_in, fan_out) in enumerate(zip(self.mlp_sizes, self.mlp_sizes[1:])):
            setattr(self, f"weight_{i}", nn.Parameter(torch.empty(fan_out, fan_in)))
            if bias:
                setattr(self, f"bias_{i}", nn.Parameter(torch.empty(fan_out)))
        self.reset_parameters()

    # Looked up by name at each use, since loading, sharding and functional calls replace parameters.
    @property
    def weights(self) -> list[nn.Parameter]:
        """A new list of each layer's weight."""
        return [getattr(self, f"weight_{i}") for i in range(self.num_layers)]

    @property
    def biases(self) -> list[nn.Parameter]:
        """A new list of each layer's bias, or an empty one."""
        return [getattr(self, f"bias_{i}") for i in range(self.num_layers)] if self.bias else []

    def reset_parameters(self) -> None:
        """Draw weights from N(0, 2 / (inputs + outputs)), and biases from N(0, 1 / outputs)."""
        for weight in self.weights:
            nn.init.normal_(weight, 0.0, math.sqrt(2 / max(1, sum(weight.shape))))
        for bias in self.biases:
            nn.init.normal_(bias, 0.0, math.sqrt(1 / max(1, len(bias))))

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={ACTIVATIONS[self.activation]!r}"
