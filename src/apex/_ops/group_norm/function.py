"""Group norm and instance norm."""

from torch import Tensor

from apex._ops.group_norm.operation import GROUP_NORM, check_per_channel
from apex._ops.group_norm.twin import instance_norm_torch
from apex._runtime.gate import use_kernel
from apex._runtime.torch_private import is_plain_eager


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool) -> Tensor:
    """Differentiable. The output has the dtype of `x`, and its channels are last in memory if those of `x` are."""
    return GROUP_NORM.outputs((x, weight, bias, groups, eps, silu, False))[0]


def instance_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.instance_norm`, except that channels that are last in memory stay last."""
    if not (
        use_input_stats
        and is_plain_eager()
        and x.numel()
        and use_kernel(x, weight, bias, running_mean, running_var, small=GROUP_NORM.is_small(x))
        and (positions := x.shape[2:].numel()) > 1  # for one, PyTorch has an error to raise
    ):
        return instance_norm_torch(x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    check_per_channel(x, running_mean=running_mean, running_var=running_var)
    y, moments = GROUP_NORM.outputs((x, weight, bias, x.shape[1], eps, False, True))
    if running_mean is not None and running_var is not None:
        mean, variance = moments.detach().mean(0).unbind(1)
        running_mean.copy_(running_mean.float().lerp(mean, momentum))
        running_var.copy_(running_var.float().lerp(variance * (positions / (positions - 1)), momentum))
    return y
