"""The core of the sharded optimizers (ZeRO-2; Rajbhandari et al., 2020).

Parameters lie in flat buckets, of which each rank owns one slice: it receives that slice's gradients from a
reduce-scatter, updates it, and hands the new weights to all ranks in an all-gather.

All are `ShardedOptimizer`s. DistributedFusedLAMB and the Adam of 2020 add `AfterBackwardOptimizer` to that.
DistributedFusedAdam adds `AccumulatingOptimizer`, which takes gradients during backward, and `UnscalingOptimizer`,
which answers a GradScaler.
"""
