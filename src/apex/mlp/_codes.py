"""How `mlp_function` and `mlp_cuda` are told of their layers."""

from collections.abc import Sequence

from torch import Tensor

from apex._ops.dense import Activation, Stack

ACTIVATIONS: tuple[Activation, ...] = ("none", "relu", "sigmoid")  # in the order of their codes


def coded_stack(bias: int, activation: int, parameters: Sequence[Tensor]) -> Stack:
    if activation not in (0, 1, 2):
        raise TypeError(f"activation is {activation!r}, but it must be 0 (none), 1 (ReLU) or 2 (sigmoid).")
    layers, spare = divmod(len(parameters), 2 if bias else 1)
    if spare or not layers:
        raise TypeError(
            f"{len(parameters)} tensors follow the input, with bias={bias}. "
            f"Pass every layer's weight{', then every bias' if bias else ''}."
        )
    return Stack(
        parameters[:layers], parameters[layers:] if bias else (None,) * layers, (ACTIVATIONS[activation],) * layers
    )
