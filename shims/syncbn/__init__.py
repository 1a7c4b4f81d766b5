"""The passes of synchronised batch norm, without autograd or communication.

Plain names take (N, C, ...), and `_c_last` names (..., C). Statistics and sums are float32 vectors of length C.
"""

from torch import Tensor

from apex._ops.batch_norm import by_hand


def welford_mean_var(input: Tensor, /) -> list[Tensor]:
    """The mean and the biased variance."""
    return by_hand.mean_and_variance(input, 1)


def welford_mean_var_c_last(input: Tensor, /) -> list[Tensor]:
    """`welford_mean_var` with the channel last."""
    return by_hand.mean_and_variance(input, -1)


def welford_parallel(means: Tensor, biased_variances: Tensor, counts: Tensor, eps: float, /) -> list[Tensor]:
    """From one row for each rank: the pooled mean, the unbiased variance, and 1 / sqrt(biased variance + eps)."""
    return by_hand.pooled(means, biased_variances, counts, eps)


def batchnorm_forward(
    input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, bias: Tensor | None, /
) -> Tensor:
    """weight·(input − mean)·inv_std + bias."""
    return by_hand.normalised(input, None, mean, inv_std, weight, bias, False, 1)


def batchnorm_forward_c_last(
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    fuse_relu: bool,
    /,
) -> Tensor:
    """`batchnorm_forward` with the channel last, then + z if given, then a ReLU if `fuse_relu`."""
    return by_hand.normalised(input, z, mean, inv_std, weight, bias, fuse_relu, -1)


def relu_bw_c_last(
    grad_output: Tensor,
    input: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    /,
) -> Tensor:
    """`grad_output`, with zeros where the norm plus `z` is not positive."""
    return by_hand.before_relu_gradient(grad_output, input, z, mean, inv_std, weight, bias, -1)


def reduce_bn(
    grad_output: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, /
) -> list[Tensor]:
    """Σ dy, Σ dy·(x − mean), dweight and dbias. Without a weight, the last two are empty."""
    return by_hand.gradient_sums(grad_output, input, mean, inv_std, weight, 1)


def reduce_bn_c_last(
    grad_output: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, /
) -> list[Tensor]:
    """`reduce_bn` with the channel last."""
    return by_hand.gradient_sums(grad_output, input, mean, inv_std, weight, -1)


def batchnorm_backward(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
    /,
) -> Tensor:
    """dx, from sums over all ranks and each rank's count of values in a channel."""
    return by_hand.input_gradient(grad_output, input, mean, inv_std, weight, sum_dy, sum_dy_xmu, counts, 1)


def batchnorm_backward_c_last(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
    /,
) -> Tensor:
    """`batchnorm_backward` with the channel last."""
    return by_hand.input_gradient(grad_output, input, mean, inv_std, weight, sum_dy, sum_dy_xmu, counts, -1)
