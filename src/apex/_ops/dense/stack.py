"""What a stack of dense layers consists of, and the check that it fits its input."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from apex._runtime.operands import check_alike, check_floating

Activation = Literal["none", "relu", "sigmoid", "gelu"]  # GELU is the tanh form


class Stack(NamedTuple):
    """Layer i computes activations[i](h·weights[i]ᵀ + biases[i])."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    activations: tuple[Activation, ...]

    def check(self, x: Tensor) -> None:
        check_floating("input", x)
        if torch.jit.is_tracing():  # sizes are tensors there, and the operators check them anyway
            return
        if not x.dim():
            raise RuntimeError("input has no dimensions, but its last one must hold the features.")
        width, dtype, device = x.size(-1), x.dtype, x.device
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases)):
            shape = weight.shape
            if len(shape) != 2 or shape[1] != width:
                raise RuntimeError(
                    f"{self._name('weight', layer)} has shape {tuple(shape)}, but its input has {width} features. "
                    f"It needs shape (out_features, {width})."
                )
            width = shape[0]
            if bias is not None and bias.shape != (width,):
                raise RuntimeError(
                    f"{self._name('bias', layer)} has shape {tuple(bias.shape)}, but its weight has {width} rows."
                )
            for kind, tensor in (("weight", weight), ("bias", bias)):
                if tensor is not None and (tensor.dtype != dtype or tensor.device != device):
                    check_alike(self._name(kind, layer), tensor, x)

    def _name(self, kind: str, layer: int) -> str:
        return kind if len(self.weights) == 1 else f"the {kind} of layer {layer + 1} of {len(self.weights)}"


def stack_of(parameters: Sequence[Tensor | None], activations: tuple[Activation, ...]) -> Stack:
    """From all weights followed by all biases."""
    layers = len(activations)
    return Stack(parameters[:layers], parameters[layers:], activations)  # type: ignore[arg-type]
