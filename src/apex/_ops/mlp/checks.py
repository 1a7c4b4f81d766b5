"""The forms of an MLP, and the check that its tensors fit one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._runtime.operands import check_alike, check_floating

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")

# What each form calls the projections in the places of gate, up and down. None: that place is empty.
FORMS = {
    "plain": (None, "up", "down"),
    "separate": ("gate", "up", "down"),
    "gate_first": ("gate_up", None, "down"),
    "up_first": ("gate_up", None, "down"),
}


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but must be one of {', '.join(map(repr, ACTIVATIONS))}.")


def check_tensors(x: Tensor, weights: Sequence[Any], biases: Sequence[Any], form: str, transposed: bool) -> None:
    check_floating("input", x)
    layers: list[Any] = [layer for layer in zip(FORMS[form], weights, biases) if layer[0] is not None]
    for name, weight, bias in layers:
        _check_operand(f"{name}_weight", weight, x)
        if bias is not None:
            _check_operand(f"{name}_bias", bias, x)
    if torch.jit.is_tracing():  # sizes are tensors there, and the operators check them anyway
        return
    if not x.dim():
        raise RuntimeError("input has no dimensions, but its last one must hold the features.")
    widths = [_output_width(name, weight, bias, x.size(-1), "input", transposed) for name, weight, bias in layers[:-1]]
    hidden = widths[0]
    if form == "separate" and widths[1] != hidden:
        raise RuntimeError(
            f"gate_weight has shape {tuple(weights[0].shape)} and up_weight {tuple(weights[1].shape)}. "
            "They need the same."
        )
    if layers[0][0] == "gate_up":
        if hidden % 2:
            raise RuntimeError(f"gate_up_weight has {hidden} output features, which do not make two equal halves.")
        hidden //= 2
    name, weight, bias = layers[-1]
    _output_width(name, weight, bias, hidden, "the hidden layer", transposed)


def _check_operand(name: str, tensor: Any, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}, but must be a tensor.")
    check_alike(name, tensor, x)


def _output_width(name: str, weight: Tensor, bias: Tensor | None, width: int, source: str, transposed: bool) -> int:
    if weight.dim() != 2 or weight.shape[0 if transposed else 1] != width:
        needed = f"({width}, out_features)" if transposed else f"(out_features, {width})"
        raise RuntimeError(
            f"{name}_weight has shape {tuple(weight.shape)}, but {source} has {width} features. "
            f"With transposed={transposed} it needs shape {needed}."
        )
    outputs = weight.shape[1 if transposed else 0]
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(
            f"{name}_bias has shape {tuple(bias.shape)}, but {name}_weight has {outputs} output features."
        )
    return outputs
