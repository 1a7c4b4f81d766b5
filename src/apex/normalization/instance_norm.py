"""Instance norm of 5-D input."""

import warnings

import torch
from torch import Tensor

from apex._ops.group_norm import instance_norm, instance_norm_torch

# Their checks cannot be traced symbolically.
torch.fx.wrap("instance_norm")
torch.fx.wrap("_check_input")


class InstanceNorm3dNVFuser(torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` for batched input, which keeps the `channels_last_3d` format."""

    def forward(self, input: Tensor) -> Tensor:
        _check_input(input, self.num_features, self.affine)
        use_input_stats = self.training or not self.track_running_stats
        momentum = self.momentum if self.momentum is not None else 0.0
        tensors = (input, self.running_mean, self.running_var, self.weight, self.bias)
        if torch.jit.is_scripting():
            return instance_norm_torch(*tensors, use_input_stats, momentum, self.eps)
        else:
            return instance_norm(*tensors, use_input_stats, momentum, self.eps)


class InstanceNormNVFuserFunction:
    """Called like an autograd Function. It is not one, because its derivative is that of the operation it calls."""

    @staticmethod
    def apply(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        use_input_stats: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """`F.instance_norm`, which keeps a channels-last format. A 0-dim or empty tensor stands for None."""
        if input.dim() < 3:
            raise ValueError(f"input has shape {tuple(input.shape)}, but instance norm needs (N, C, positions, ...).")
        given = (running_mean, running_var, weight, bias)
        mean, variance, weight, bias = (t if t is not None and t.dim() and t.numel() else None for t in given)
        return instance_norm(input, mean, variance, weight, bias, use_input_stats, momentum, eps)


def _check_input(input: Tensor, num_features: int, affine: bool) -> None:
    if input.dim() != 5:
        raise ValueError(f"input has {input.dim()} dimensions, but instance norm needs 5: (N, C, D, H, W).")
    if not torch.jit.is_tracing() and input.shape[1] != num_features:
        problem = f"input has {input.shape[1]} channels, but num_features is {num_features}."
        if affine:
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=2)
