"""Flat buckets on `torch.distributed`: the engine of DistributedDataParallel and the sharded optimizers."""

from apex._distributed.buckets.hooks import EndOfBackward, watch_gradient
from apex._distributed.buckets.layout import FlatLayout, grouped, partition
from apex._distributed.buckets.schedule import Schedule

__all__ = ["EndOfBackward", "FlatLayout", "Schedule", "grouped", "partition", "watch_gradient"]
