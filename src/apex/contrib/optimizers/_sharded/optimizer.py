"""What the sharded optimizers share: the buckets, and the ways of gradients into them and of weights out."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._distributed.agreement import check_agreement
from apex._distributed.broadcast import broadcast_parameters
from apex._distributed.buckets import partition
from apex._mixed_precision.step import evaluated
from apex._ops.multi_tensor import Columns, TensorLists
from apex._runtime import gate
from apex._runtime.upload import is_capturing
from apex.contrib.optimizers._sharded import on_first_use
from apex.contrib.optimizers._sharded.bucket import Dtypes, StateBucket
from apex.contrib.optimizers._sharded.gathering import ParameterBucket
from apex.contrib.optimizers._sharded.gradients import Gradients
from apex.contrib.optimizers._sharded.grid import Grid
from apex.optimizers._base import Closure, Params
from apex.optimizers._options import Group, check_options


class ShardedOptimizer(torch.optim.Optimizer):
    """A parameter gets its place and its state when first needed, so that weights loaded before then count."""

    _reduces_gradients = True  # so amp, which sees only this rank's, must keep away
    pipeline_size = 2  # how many buckets may be under way

    def __init__(self, params: Params, defaults: Group, grid: Grid) -> None:
        check_options(defaults)
        self._grid, self._is_built = grid, False
        self._places: dict[Tensor, tuple[int, int]] = {}  # the group, and the index in it
        self._slots: dict[Tensor, tuple[int, int]] = {}  # the bucket, and the slot in it
        self._unplaced: list[Tensor] = []
        self._buckets: list[StateBucket] = []
        self._gradients: list[Gradients] = []
        self._under_way: collections.deque[Gradients] = collections.deque()
        self._agreed: int | None = None  # how many buckets there were when the ranks last compared their set-ups
        self._params_buckets: dict[int, ParameterBucket] = {}
        super().__init__(params, defaults)
        self._shared.update(buckets=self._buckets, shards=[])
        self._broadcast_params()
        self._is_built = True

    def add_param_group(self, param_group: Group) -> None:
        """Collective after construction, since it broadcasts."""
        if isinstance(param_group, dict):
            check_options(param_group)
        super().add_param_group(param_group)
        params, number = self.param_groups[-1]["params"], len(self.param_groups) - 1
        for index, p in enumerate(params):
            if p.dtype not in gate.KERNEL_DTYPES or type(p).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                self.param_groups.pop()
                raise ValueError(
                    f"parameter {index} of group {number} is a {type(p).__name__} of {p.dtype}, but "
                    f"{type(self).__name__} takes plain float32, float16 and bfloat16 tensors."
                )
        for index, p in enumerate(params):
            if self._places.setdefault(p, (number, index)) == (number, index):
                self._unplaced.append(p)
        if self._is_built:
            self.param_sync()
            self._broadcast_params()

    def parameters(self) -> Iterator[Tensor]:
        """All parameters, group by group."""
        return (p for group in self.param_groups for p in group["params"])

    def param_sync(self) -> None:
        """Wait until the model has the weights of the last step."""
        if self._params_buckets:
            on_first_use.land(self._params_buckets.values())
            self._params_buckets = {}

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"{type(self).__name__} holds process groups, so it cannot be copied. Use state_dict().")

    @property
    def device(self) -> torch.device:
        """Where the state lives: with the parameters."""
        return next(iter(self._places), torch.empty(0)).device

    @property
    def _shared(self) -> dict[Any, Any]:
        """The state that is no one parameter's: "step", "buckets", and "shards", this rank's share of each bucket."""
        return self.state["shared"]  # type: ignore[index]

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        return torch.zeros(1, dtype=torch.int32, device=self.device)

    def _broadcast_params(self) -> None:
        broadcast_parameters(self._places, self._grid.everyone)

    def _begin_step(self, closure: Closure) -> Any:
        """Returns the closure's loss. Callers may have edited the groups, so they are checked at every step."""
        loss = evaluated(closure)
        for group in self.param_groups:
            check_options(group)
        return loss

    # What a subclass provides.

    def _init_trainable(self) -> None:
        """Give a place to every trainable parameter that lacks one, in an order that is the same on all ranks."""
        raise NotImplementedError

    def _init_state(self, bucket: StateBucket) -> tuple[Gradients, Any]:
        """Also the bucket's entry in `state["shards"]`."""
        raise NotImplementedError

    def _set_up(self) -> dict[str, object]:
        """What must be the same on all ranks."""
        return {
            "which parameters are trained": self._trained(),
            "the buckets' parameters": [list(map(self._places.get, bucket.params)) for bucket in self._buckets],
            "the buckets' sizes": [bucket.bucket_size for bucket in self._buckets],
            "the buckets' dtypes": [(*bucket.dtypes(), bucket.wire_dtype) for bucket in self._buckets],
            "the number of shards": self._grid.shard_count,
            "the step count, which a checkpoint brings": int(self._shared["step"]),
        }

    # Buckets.

    def _trained(self) -> list[bool]:
        return [p.requires_grad for p in self._places]

    def _trainable_unplaced(self) -> list[Tensor]:
        """In the order in which backward usually reaches them."""
        return [p for p in reversed(self._unplaced) if p.requires_grad]

    def _new_buckets(self, params: Iterable[Tensor], dtypes: Dtypes, capacity: float) -> list[StateBucket]:
        """Of `capacity` elements, for those of `params` that are ours and have no place yet. Changes nothing."""
        fresh, buckets = (
            [p for p in dict.fromkeys(params) if p in self._places and p not in self._slots],
            [*self._buckets],
        )
        if strays := {p.device for p in fresh} - {self.device}:
            raise ValueError(f"parameters are on {self.device} and on {strays.pop()}. Give each device an optimizer.")
        for members in partition(fresh, Tensor.numel, lambda p: p.dtype, capacity):
            offset = sum(bucket.bucket_size for bucket in buckets if bucket.dtypes() == dtypes)
            places = [self._places[p] for p in members]
            buckets.append(StateBucket(len(buckets), members, places, dtypes, self._grid, offset))
        return buckets[len(self._buckets) :]

    def _place(self, params: Iterable[Tensor], dtypes: Dtypes, capacity: float) -> None:
        """Give them new buckets, and state."""
        for bucket in self._new_buckets(params, dtypes, capacity):
            with torch.no_grad(), torch.inference_mode(False):
                gradients, shards = self._init_state(bucket)
            for slot, p in enumerate(bucket.params):
                self._slots[p] = len(self._buckets), slot
                self.state[p]["fragments"] = [bucket.fragments[slot]]
            self._buckets.append(bucket)
            self._gradients.append(gradients)
            self._shared["shards"].append(shards)
        self._unplaced = [p for p in self._unplaced if p not in self._slots]

    def _trainable_slots(self, bucket: StateBucket) -> dict[int, list[int]]:
        """By parameter group."""
        slots: dict[int, list[int]] = {}
        for slot, (p, fragment) in enumerate(zip(bucket.params, bucket.fragments)):
            if p.requires_grad:
                slots.setdefault(fragment.param_group_id, []).append(slot)
        return slots

    def _as_wholes(self, columns: Columns) -> TensorLists:
        """Lists of pieces, one for each parameter, whose norms are those of the whole parameters."""
        return TensorLists(columns, splits={self._grid.shards: range(len(columns[0]))})

    # Communication.

    @property
    def _is_agreed(self) -> bool:
        return self._agreed == len(self._buckets)

    def _agree(self) -> None:
        """Before new buckets are first sent."""
        if not self._is_agreed and self._grid.size > 1 and not is_capturing(self.device):
            check_agreement(self._set_up(), self._grid.everyone, self.device)
        self._agreed = len(self._buckets)

    @torch.no_grad()
    def _send(self, number: int, factor: Tensor | None = None) -> None:
        self._receive(leave=self.pipeline_size - 1)
        self._gradients[number].send(factor)
        self._under_way.append(self._gradients[number])

    @torch.no_grad()
    def _receive(self, leave: int = 0) -> None:
        while len(self._under_way) > max(leave, 0):
            self._under_way.popleft().receive()

    def _start_gather(self, number: int, shard: Tensor, slots: Sequence[int], skip: Tensor | None) -> None:
        gather = self._params_buckets[number] = ParameterBucket(self._buckets[number], shard, slots, skip)
        self._check_params_shard_dtypes({number: gather})
        gather.start()

    def _check_params_shard_dtypes(self, params_buckets: dict[int, ParameterBucket]) -> None:
        """Round new weights to the dtype that they travel in."""
        for gather in params_buckets.values():
            gather.params_shard = gather.params_shard.to(gather.bucket.wire_dtype)
