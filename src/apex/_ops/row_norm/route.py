"""The checks and the choice of path for one kind of call, made once and remembered."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from apex._ops.row_norm.settings import Settings, settle
from apex._ops.row_norm.twin import row_norm_forward_torch
from apex._runtime.gate import kernels, use_kernel
from apex._runtime.signatures import remembered

SMALL = 2**22  # elements

Gradients = tuple[Tensor, Tensor | None, Tensor | None]


def is_small(size: int, width: int) -> bool:
    """Whether PyTorch's operator has finished before Python could have launched ours.

    It gives each row a block of threads, so a narrow row costs as much as one of 512, and a wide one is slow however
    few there are. An odd width triples its time.
    """
    return 0 < width <= 4096 and size // width * max(width, 512) * (3 if width % 4 else 1) < SMALL


class Route(NamedTuple):
    settings: Settings
    on_kernel: bool

    @staticmethod
    def once(x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings) -> "Route":
        return Route(settings, use_kernel(x, weight, bias) and x.numel() > 0)

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        if not self.on_kernel:
            return row_norm_forward_torch(x, weight, bias, self.settings)
        shape, eps, centred, one_plus, _, _, dtype = self.settings
        return kernels("row_norm.forward").forward(x, weight, bias, shape, eps, centred, one_plus, dtype)

    def backward(
        self, dy: Tensor, saved: Tensor, weight: Any, bias: Any, mean: Any, rstd: Tensor, parameters: bool
    ) -> Gradients:
        """On the kernels."""
        shape, _, centred, one_plus, memory_efficient, dtype, _ = self.settings
        least_gain = self.settings.least_gain if memory_efficient else None
        return kernels("row_norm.backward").backward(
            dy, saved, weight, bias, mean, rstd, shape, least_gain, centred, one_plus, dtype, parameters
        )


@remembered
def route_for(x: Tensor, weight: Tensor | None, bias: Tensor | None, options: tuple[Any, ...], *_: Any) -> Route:
    """For plain tensors in eager code. The `options` are those of `settle`. The rest only joins the signature."""
    settings, size = settle(x, weight, bias, *options), x.numel()
    small = is_small(size, math.prod(settings.shape)) and not settings.memory_efficient
    return Route(settings, size > 0 and use_kernel(x, weight, bias, small=small))
