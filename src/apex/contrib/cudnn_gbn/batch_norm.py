"""Batch norm in channels-last memory over runs of ranks."""

import torch
from torch import Tensor

from apex._distributed.collectives import rank_and_world
from apex._runtime.operands import follow_autocast
from apex.contrib._group_batch_norm import GroupBatchNorm


class GroupBatchNorm2d(GroupBatchNorm):
    """`SyncBatchNorm` of (N, C, H, W) input within runs of `group_size` ranks.

    The output is in channels-last memory and, under autocast, has autocast's dtype.
    """

    def __init__(
        self,
        num_features: int,
        group_size: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(
            num_features, group_size, eps=eps, momentum=momentum, affine=affine, track_running_stats=track_running_stats
        )
        rank = rank_and_world()[0]
        self.group_id, self.group_rank = divmod(rank, group_size)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if input.dim() != 4:
            raise ValueError(f"input has shape {tuple(input.shape)}, but must be 4-D: (N, C, H, W).")
        return super().forward(follow_autocast(input).contiguous(memory_format=torch.channels_last))
