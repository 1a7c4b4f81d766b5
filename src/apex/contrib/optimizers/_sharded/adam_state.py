"""One bucket's share of Adam's state, in each of the ways that DistributedFusedAdam can store it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from apex._ops import scaling
from apex._ops.multi_tensor import TensorLists, formats
from apex._runtime import gate
from apex.contrib.optimizers._sharded.bucket import Dtypes, StateBucket

NAMES = ("param", "exp_avg", "exp_avg_sq")


def checked_dtypes(dtypes: Sequence[torch.dtype]) -> Dtypes:
    for name, dtype in zip(("dtype", "grad_sync_dtype", "param_sync_dtype"), dtypes):
        if dtype not in gate.KERNEL_DTYPES:
            raise ValueError(f"{name} is {dtype}, but it must be torch.float32, torch.float16 or torch.bfloat16.")
    return dtypes[0], dtypes[1], dtypes[2]


def check_storage(dtypes: Dtypes, has_masters: bool, has_remainders: bool, is_scaled: bool) -> None:
    dtype, _, param_sync_dtype = dtypes
    if has_remainders and (has_masters, dtype, param_sync_dtype) != (False, torch.float32, torch.bfloat16):
        raise RuntimeError(
            "store_param_remainders needs store_params=False, dtype=torch.float32 and param_sync_dtype="
            f"torch.bfloat16, but they are {has_masters}, {dtype} and {param_sync_dtype}."
        )
    if is_scaled and (not has_masters or dtype == torch.float32):
        raise RuntimeError(
            f"with_scaled_states needs store_params=True and a 16-bit dtype, but they are {has_masters} and {dtype}."
        )


class Stored:
    """A shard, kept in the bucket's dtype."""

    def __init__(self, bucket: StateBucket) -> None:
        self.bucket, self.shard = bucket, bucket.new_shard(bucket.dtype)

    def read(self) -> Tensor:
        """The values. After changing them, call `write`."""
        return self.shard

    def write(self, values: Tensor, skip: Tensor | None = None) -> None:
        if values is not self.shard:
            self.shard.copy_(values)


class Scaled(Stored):
    """Each piece is divided by a factor that takes its largest magnitude to half of the dtype's."""

    def __init__(self, bucket: StateBucket) -> None:
        super().__init__(bucket)
        self._factors = torch.ones(len(bucket.params), dtype=torch.float32, device=bucket.device)

    def read(self) -> Tensor:
        values = self.bucket.new_shard(torch.float32)
        scaling.scale_each(self.bucket.pieces(self.shard), self.bucket.pieces(values), self._factors)
        return values

    def write(self, values: Tensor, skip: Tensor | None = None) -> None:
        pieces = self.bucket.pieces(values)
        peaks = TensorLists([pieces]).apply(scaling.PEAK, 1.0, each=True).each[0]
        # bfloat16 has float32's range, so without a floor the factor would vanish and its inverse overflow.
        factors = (peaks / (torch.finfo(self.shard.dtype).max / 2)).clamp_(min=2.0**-120)
        scaling.scale_each(pieces, self.bucket.pieces(self.shard), 1 / factors, skip)
        self._factors.copy_(factors if skip is None else torch.where(skip != 0, self._factors, factors))


class AdamState:
    """The moments, and of the weights: masters, their low halves, or nothing."""

    def __init__(self, bucket: StateBucket, has_masters: bool, has_remainders: bool, is_scaled: bool) -> None:
        kind = Scaled if is_scaled and bucket.dtype != torch.float32 else Stored
        self._bucket, self._moments = bucket, [kind(bucket), kind(bucket)]
        self._master = kind(bucket) if has_masters else None
        self._remainders: Tensor | None = None
        self._loaded: Tensor | None = None  # masters from a checkpoint, until the model is sure to have been loaded too
        if self._master is not None:
            self._master.write(bucket.shard_of(bucket.params, torch.float32))
        elif has_remainders and bucket.param_sync_dtype == torch.bfloat16:
            self._remainders = formats.low_half(bucket.shard_of(bucket.params, torch.float32))

    def update_bytes(self) -> list[int]:
        """What `update` may allocate besides the new weights: float32 shards for values that are stored otherwise."""
        bucket, stored = self._bucket, [self._master, *self._moments]
        shards = sum(part is None or isinstance(part, Scaled) for part in stored)
        if not gate.kernels_run_on(bucket.device):  # the twin's copies of the lists, and its work on one format
            shards += 4 + formats.BYTES_PER_ELEMENT // 4 * (self._remainders is not None)
        return [4 * bucket.shard_size] * shards

    def update(
        self,
        grads: Sequence[Tensor],
        slots_by_group: dict[int, list[int]],
        rule: Callable[[int, TensorLists], None],
        skip: Tensor | None,
    ) -> Tensor:
        """Run `rule` on (g, p, m, v, copy) for each group. Returns the shard of new weights."""
        bucket, stored = self._bucket, [*filter(None, [self._master]), *self._moments]
        values = [part.read() for part in stored]
        weights = new = self._from_model() if self._master is None else values[0]
        extra = self._remainders
        if extra is None and weights.dtype != bucket.wire_dtype:
            extra = new = torch.empty_like(weights, dtype=bucket.wire_dtype)
        columns = [grads, *map(bucket.pieces, (weights, *values[-2:])), None if extra is None else bucket.pieces(extra)]
        for group, slots in slots_by_group.items():
            if here := [slot for slot in slots if bucket.fragments[slot].in_local_shard]:
                chosen = [column and [column[slot] for slot in here] for column in columns]
                rule(group, TensorLists(chosen, has_remainders=self._remainders is not None))
        for part, value in zip(stored, values):
            part.write(value, skip)
        self._loaded = None
        return new

    def saved(self) -> list[dict[str, Tensor]]:
        """The whole state of each parameter. Collective."""
        if self._master is not None:
            weights = self._master.read()
        elif self._remainders is not None:
            weights = formats.join(self._from_model(), self._remainders)
        else:
            weights = self._from_model().to(self._bucket.dtype)
        wholes = [self._bucket.wholes_of(shard) for shard in (weights, *(part.read() for part in self._moments))]
        return [dict(zip(NAMES, tensors)) for tensors in zip(*wholes)]

    def load(self, states: Sequence[dict[str, Tensor]]) -> None:
        shards = (self._bucket.shard_of([state[name] for state in states], torch.float32) for name in NAMES)
        weights = next(shards)
        if self._master is not None:
            self._master.write(weights)
        elif self._remainders is not None:
            self._remainders.copy_(formats.low_half(weights))
            self._loaded = weights
        for part, values in zip(self._moments, shards):
            part.write(values)

    def _from_model(self) -> Tensor:
        params = self._bucket.params
        if self._remainders is None:
            return self._bucket.shard_of(params, params[0].dtype)
        high = self._bucket.shard_of(params, params[0].dtype)
        high = high if high.dtype == torch.bfloat16 else formats.high_half(high)
        if self._loaded is None:
            return high
        # A model that was rounded from masters has its ties at the even neighbour, and not at the one that we need.
        return torch.where(high == self._loaded.bfloat16(), formats.high_half(self._loaded), high)
