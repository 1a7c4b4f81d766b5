"""Group norm with a fused activation, as a module and as a function."""

import torch
from torch import Tensor

from apex._ops.group_norm import group_norm, group_norm_torch

torch.fx.wrap("group_norm")  # its checks cannot be traced symbolically


def cuda_group_norm_nhwc_one_pass(
    x: Tensor, G: int, weight: Tensor | None, bias: Tensor | None, eps: float, act: str | None = None
) -> Tensor:
    """`act(F.group_norm(x, G, weight, bias, eps))`, on any device and in any layout. See `GroupNorm`."""
    return group_norm(x, G, weight, bias, eps, _is_silu(act))


cuda_group_norm_nhwc_two_pass = cuda_group_norm_v2_nhwc = cuda_group_norm_nhwc_one_pass


def torch_group_norm(x: Tensor, g: int, w: Tensor | None, b: Tensor | None, eps: float, act: str | None = "") -> Tensor:
    """The same function as `cuda_group_norm_nhwc_one_pass`, with other names for its arguments."""
    return group_norm(x, g, w, b, eps, _is_silu(act))


class GroupNorm(torch.nn.Module):
    """Group norm (Wu and He, 2018) of (batch, channels, ...) input, followed by SiLU if `act` is "silu" or "swish".

    The maths is in float32, activation included. The output has the input's dtype, also under autocast, and is
    channels-last if the input is.

    >>> GroupNorm(2, 6, act="SiLU")
    GroupNorm(2, 6, eps=1e-05, affine=True, act=silu)
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"num_channels ({num_channels}) must be divisible by num_groups ({num_groups}).")
        _is_silu(act)
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self.act = act and act.lower()
        self.weight: torch.nn.Parameter | None
        self.bias: torch.nn.Parameter | None
        for name in ("weight", "bias"):
            values = torch.nn.Parameter(torch.empty(num_channels, device=device, dtype=dtype)) if affine else None
            self.register_parameter(name, values)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0."""
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return group_norm_torch(input, self.num_groups, self.weight, self.bias, self.eps, _is_silu(self.act))
        else:
            return group_norm(input, self.num_groups, self.weight, self.bias, self.eps, _is_silu(self.act))

    def extra_repr(self) -> str:
        activation = f", act={self.act}" if self.act else ""
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}{activation}"


def _is_silu(act: str | None) -> bool:
    if act is None or act == "":
        return False
    if not isinstance(act, str) or act.lower() not in ["silu", "swish"]:
        raise ValueError(f"act is '{act}', but must be None, '', 'silu' or 'swish'.")
    return True
