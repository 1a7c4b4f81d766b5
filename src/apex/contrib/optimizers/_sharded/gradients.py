"""A bucket's gradients: accumulated whole on each rank, then reduced into one slice for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._distributed.collectives import all_reduce, reduce_scatter, wait_for
from apex._distributed.streams import keep_alive
from apex._ops import scaling
from apex._runtime.torch_private import versions
from apex.contrib.optimizers._sharded.bucket import StateBucket


class Gradients:
    """`shard` holds what has been reduced since `clear`.

    The whole-size accumulator lives from a first gradient until it is sent, and its reduction is added to `shard`.
    If it `persists`, it keeps its sum and its address, and its reduction replaces `shard`.
    """

    def __init__(self, bucket: StateBucket, averages: bool, persists: bool) -> None:
        self._bucket, self._factor, self._persists = bucket, 1 / bucket.grid.size if averages else 1.0, persists
        self.shard = bucket.new_shard(bucket.grad_sync_dtype)
        self.pieces = bucket.pieces(self.shard)
        self._flat = self._new_flat().zero_() if persists else None
        self.views = [] if self._flat is None else bucket.layout.views(self._flat)
        self._written: set[int] = set()
        self._sent_version = self._version()
        self._in_flight: tuple[Any, Tensor, float] | None = None

    @property
    def has_unsent(self) -> bool:
        return self._version() != self._sent_version if self._persists else self._flat is not None

    def add(self, slot: int, grad: Tensor) -> None:
        if self._persists:
            if grad.layout is not torch.strided or grad.data_ptr() != self.views[slot].data_ptr():
                self.views[slot].add_(grad)
            return
        self._flat = self._new_flat() if self._flat is None else self._flat
        keep_alive(self._flat)
        view = self._bucket.layout.view(self._flat, slot)
        (view.add_ if slot in self._written else view.copy_)(grad.to_dense())
        self._written.add(slot)

    def add_all(self, grads: Sequence[Tensor | None]) -> None:
        """`add` for every slot at once, into an accumulator that does not persist and is empty."""
        self._flat = flat = self._new_flat()
        present = {slot: grad.to_dense() for slot, grad in enumerate(grads) if grad is not None}
        scaling.scale(list(present.values()), [self._bucket.layout.view(flat, slot) for slot in present], 1.0)
        self._written = set(present)

    def send(self, factor: Tensor | None = None) -> None:
        """Start reducing the accumulator, times `factor`."""
        self.receive()
        # All is allocated before the accumulator is given up, so that running out of memory loses no gradient.
        received, after = torch.empty_like(self.shard), self._factor
        factors: list[Any] = [] if factor is None else [factor]
        if received.dtype == torch.float16:  # whose sum could overflow where the mean does not
            factors, after = [after, *factors], 1.0
        scaled = self._new_flat() if factors and self._persists else None
        keep_alive(flat := self._take())
        for each in factors:
            flat = torch.mul(flat, each, out=flat if scaled is None else scaled)
        self._in_flight = reduce_scatter(received, flat, self._bucket.grid.shards, async_op=True), received, after

    def receive(self) -> None:
        if self._in_flight is not None:
            (work, received, after), self._in_flight = self._in_flight, None
            wait_for(work)
            keep_alive(received)
            if self._bucket.grid.replica_count > 1:
                all_reduce(received, self._bucket.grid.replicas)
            if self._persists:
                torch.mul(received, after, out=self.shard)
            else:
                self.shard.add_(received, alpha=after)

    def clear(self) -> None:
        self.receive()
        self.shard.zero_()
        self._flat = self._flat.zero_() if self._persists and self._flat is not None else None
        self._written, self._sent_version = set(), self._version()

    def _take(self) -> Tensor:
        flat = self._new_flat() if self._flat is None else self._flat
        if self._persists:
            self._sent_version = self._version()
            return flat
        layout = self._bucket.layout
        if missing := [layout.view(flat, slot) for slot in range(len(layout.shapes)) if slot not in self._written]:
            torch._foreach_zero_(missing)
        self._flat, self._written = None, set()
        return flat

    def _new_flat(self) -> Tensor:
        return self.shard.new_empty(self._bucket.bucket_size)

    def _version(self) -> int:
        return versions([self._flat])[0] if self._persists and self._flat is not None else 0
