"""The MLPs of transformers, each as one autograd node that keeps only its input and its pre-activations."""

import torch
from torch import Tensor, nn

from apex._ops.mlp import MLP as _MLP
from apex._ops.mlp import check_activation, hidden_of
from apex._runtime.torch_private.linears import plain_linears

__all__ = ["MLP", "GatedMLP", "gated_mlp", "joined_gated_mlp", "mlp"]


def gated_mlp(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "silu",
    transposed: bool = False,
) -> Tensor:
    """down(activation(gate(input)) · up(input)), where each projection is `F.linear` with its weight and bias.

    `activation` is "silu", "gelu", "gelu_tanh" or "relu". With `transposed`, the weights are (in, out).
    """
    return _MLP(
        input, gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias, "separate", activation, transposed
    )


def joined_gated_mlp(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "silu",
    gate_first: bool = True,
    transposed: bool = False,
) -> Tensor:
    """`gated_mlp` with one projection for gate and up. The first half of its output is activated, or the second."""
    form = "gate_first" if gate_first else "up_first"
    return _MLP(input, gate_up_weight, None, down_weight, gate_up_bias, None, down_bias, form, activation, transposed)


def mlp(
    input: Tensor,
    up_weight: Tensor,
    up_bias: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor | None = None,
    *,
    activation: str = "gelu",
    transposed: bool = False,
) -> Tensor:
    """down(activation(up(input))). The options are those of `gated_mlp`."""
    return _MLP(input, None, up_weight, down_weight, None, up_bias, down_bias, "plain", activation, transposed)


class GatedMLP(nn.Module):
    """`gated_mlp` on the linear layers `gate_proj`, `up_proj` and `down_proj`.

    If `joined`, the first two are one layer, `gate_up_proj`, with the gate first. While any of the layers has hooks,
    or is no longer a plain `nn.Linear`, they are called one by one, and nothing is fused.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        activation: str = "silu",
        bias: bool = False,
        joined: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_activation(activation)
        self.features, self.hidden_features = features, hidden_features
        self.activation, self.joined = activation, joined
        if joined:
            self.gate_up_proj = nn.Linear(features, 2 * hidden_features, bias, device, dtype)
        else:
            self.gate_proj = nn.Linear(features, hidden_features, bias, device, dtype)
            self.up_proj = nn.Linear(features, hidden_features, bias, device, dtype)
        self.down_proj = nn.Linear(hidden_features, features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self.joined:
            if found := plain_linears(self, ("gate_up_proj", "down_proj")):
                return joined_gated_mlp(input, *found[::2], *found[1::2], activation=self.activation)
            return self.down_proj(hidden_of(self.gate_up_proj(input), None, "gate_first", self.activation))
        if found := plain_linears(self, ("gate_proj", "up_proj", "down_proj")):
            return gated_mlp(input, *found[::2], *found[1::2], activation=self.activation)
        return self.down_proj(hidden_of(self.gate_proj(input), self.up_proj(input), "separate", self.activation))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class MLP(nn.Module):
    """`mlp` on the linear layers `up_proj` and `down_proj`.

    While either has hooks, or is no longer a plain `nn.Linear`, they are called one by one, and nothing is fused.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        activation: str = "gelu",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_activation(activation)
        self.features, self.hidden_features, self.activation = features, hidden_features, activation
        self.up_proj = nn.Linear(features, hidden_features, bias, device, dtype)
        self.down_proj = nn.Linear(hidden_features, features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        if found := plain_linears(self, ("up_proj", "down_proj")):
            return mlp(input, *found, activation=self.activation)
        return self.down_proj(hidden_of(self.up_proj(input), None, "plain", self.activation))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
