"""New weights on their way from their owners to every rank's model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._distributed.collectives import all_gather, wait_for
from apex._distributed.streams import keep_alive
from apex._ops import scaling
from apex.contrib.optimizers._sharded.bucket import StateBucket


@dataclasses.dataclass(eq=False)
class ParameterBucket:
    """One bucket's all-gather. The parameters in `slots` get its values when it lands, unless `skip` is set."""

    bucket: StateBucket
    params_shard: Tensor
    slots: Sequence[int]
    skip: Tensor | None = None
    params_bucket: Tensor | None = None  # while it is under way
    _work: Any = None

    @property
    def params(self) -> list[Tensor]:
        return [self.bucket.params[slot] for slot in self.slots]

    def start(self) -> None:
        self.params_bucket = self.params_shard.new_empty(self.bucket.bucket_size)
        self._work = all_gather(self.params_bucket, self.params_shard, self.bucket.grid.shards, async_op=True)

    @torch.no_grad()
    def land(self) -> None:
        if (flat := self.params_bucket) is not None:
            wait_for(self._work)
            keep_alive(flat)
            scaling.copy([self.bucket.layout.view(flat, slot) for slot in self.slots], self.params, self.skip)
            self.params_bucket = self._work = None
            self.params_shard = flat.new_empty(0)
