"""The passes of `apex.contrib.group_norm` over (N, C, H, W), one at a time and without autograd."""

from torch import Tensor

from apex._ops.group_norm import by_hand

__all__ = ["OnePass", "TwoPass", "backward", "forward"]

OnePass, TwoPass = 1, 2  # values for `passes`, which changes nothing


def forward(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, passes: int, with_swish: bool = False
) -> list[Tensor]:
    """The channels-last output, and statistics for `backward`."""
    return by_hand.forward(x, groups, weight, bias, eps, with_swish)


def backward(
    dy: Tensor,
    statistics: Tensor,
    x: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    passes: int,
    with_swish: bool = False,
) -> list[Tensor]:
    """dx, dweight and dbias."""
    return by_hand.backward(dy, statistics, x, groups, weight, bias, eps, with_swish)
