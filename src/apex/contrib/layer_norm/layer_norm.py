"""`FastLayerNorm` and its functions. They run on the same kernels as `FusedLayerNorm`, at any width."""

from typing import Any

import torch
from torch import Tensor, nn

from apex._ops.row_norm import RowNormFunction, backward_from_context, norm_in_function, row_norm, row_norm_scriptable


class FastLayerNormFN(RowNormFunction):
    """Layer norm over the last dimension, in the dtype of `gamma`. Ignores autocast."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        return norm_in_function(ctx, x, gamma, beta, gamma.shape, epsilon, True, "weight", memory_efficient)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return *backward_from_context(ctx, grad_output), None, None


def _fast_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
    """`FastLayerNormFN.apply`, following autocast."""
    return row_norm(x, weight, bias, weight.shape, epsilon, True, "weight", memory_efficient, autocast=True)


class FastLayerNorm(nn.Module):
    """y = (x − mean) / sqrt(variance + epsilon) · weight + bias over the last dimension, in the weight's dtype.

    `memory_efficient` and `use_1p` are as in `apex.normalization.FusedLayerNorm`.
    """

    __constants__ = ("memory_efficient", "use_1p")
    # Modules pickled by older releases of NVIDIA Apex lack these two.
    memory_efficient = False
    use_1p = False

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False, *, use_1p: bool = False):
        super().__init__()
        self.epsilon, self.memory_efficient, self.use_1p = eps, memory_efficient, use_1p
        self.weight, self.bias = (nn.Parameter(torch.empty(hidden_size)) for _ in range(2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make the gain 1 and the bias 0."""
        nn.init.constant_(self.weight, 0.0 if self.use_1p else 1.0)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, eps = self.weight, self.bias, self.epsilon
        if torch.jit.is_scripting():
            return row_norm_scriptable(x, weight, bias, list(weight.shape), eps, True, self.use_1p, "weight")
        else:  # TorchScript leaves this branch uncompiled
            return row_norm(
                x, weight, bias, weight.shape, eps, True, "weight", self.memory_efficient, self.use_1p, True
            )
