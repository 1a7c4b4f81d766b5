"""The ranks of a sharded optimizer."""

from typing import Any

import torch.distributed as dist


class Grid:
    """State is split over the group `shards` and repeated over `replicas`. Their product is `everyone`."""

    def __init__(self, everyone: Any = None, shards: Any = None, replicas: Any = None) -> None:
        self.everyone: Any = dist.group.WORLD if everyone is None else everyone
        self.shards, self.replicas = self.everyone if shards is None else shards, replicas
        self.size, self.shard_count = dist.get_world_size(self.everyone), dist.get_world_size(self.shards)
        self.shard = dist.get_rank(self.shards)
        self.replica_count = 1 if replicas is None else dist.get_world_size(replicas)
        if min(self.size, self.shard_count, self.replica_count) < 1:
            raise RuntimeError(f"rank {dist.get_rank()} is not a member of every process group that it was given.")
        if self.shard_count * self.replica_count != self.size:
            raise RuntimeError(
                f"process_group has {self.size} ranks, but distributed_process_group has {self.shard_count} and "
                f"redundant_process_group has {self.replica_count}. The first must be the product of the others."
            )
