"""The way to call batch norm."""

from typing import Any

from torch import Tensor

from apex._ops.batch_norm.across_ranks import across_ranks
from apex._ops.batch_norm.operation import BATCH_NORM
from apex._ops.batch_norm.passes import update_running
from apex._runtime.operation import Path

_OPERATOR = Path.OPERATOR


def batch_norm(
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    from_batch: bool,
    momentum: float | None,
    eps: float,
    channel_last: bool,
    relu: bool,
    group: Any,
) -> Tensor:
    """The differentiable norm of `x`, plus `z`, through a ReLU if `relu`.

    With `from_batch`, the statistics are those of the batch on all ranks of `group` (None: this process), and the
    buffers that are given are updated. A `momentum` of None is 1 / `batches`. Otherwise the buffers are the statistics.
    """
    if not from_batch:
        batches, group = None, None
    momentum = float(momentum) if momentum is not None else None if batches is not None else 0.0
    tensors = (x, z, weight, bias, running_mean, running_var, batches)
    options = (from_batch, momentum, -1 if channel_last else 1, float(eps), bool(relu), group is not None)
    route = BATCH_NORM.route(tensors + options)
    if group is not None:
        return across_ranks(tensors, route, group)
    if route.path is _OPERATOR and from_batch:
        y, moments = BATCH_NORM.outputs((x, z, weight, bias, None, None, None), route)
        update_running(moments.detach(), running_mean, running_var, batches, momentum)
        return y
    return BATCH_NORM.outputs(tensors, route)[0]
