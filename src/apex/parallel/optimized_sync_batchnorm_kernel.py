"""`SyncBatchNorm`'s computation as a function."""

from typing import Any

from torch import Tensor

from apex._ops.batch_norm import batch_norm, peers

__all__ = ["SyncBatchnormFunction"]


class SyncBatchnormFunction:
    """Called like an autograd Function. It is not one, because its derivative is that of the operation it calls."""

    @staticmethod
    def apply(
        input: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        eps: float,
        track_running_stats: bool = True,
        momentum: float = 1.0,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> Tensor:
        """With `track_running_stats` it is the layer in training mode, and without in evaluation mode."""
        if not track_running_stats and (running_mean is None or running_variance is None):
            raise ValueError("track_running_stats=False normalises by running_mean and running_variance. Pass both.")
        tensors = (input, z, weight, bias, running_mean, running_variance, None)
        group = peers(process_group) if track_running_stats else None
        return batch_norm(*tensors, bool(track_running_stats), momentum, eps, channel_last, fuse_relu, group)
