"""Instance norm of 5-D input."""

import torch
from torch import Tensor


class InstanceNorm3dNVFuser(torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` for batched input, which keeps the `channels_last_3d` format."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 5:
            raise ValueError(f"input has {input.dim()} dimensions, but instance norm needs 5: (N, C, D, H, W).")
        return super().forward(input)
