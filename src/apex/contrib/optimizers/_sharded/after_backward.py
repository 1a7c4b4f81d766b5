"""The sharded optimizers of the MLPerf scripts: gradients stay in `.grad`, and are reduced after backward."""

import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._distributed.agreement import assert_agreement
from apex._distributed.buckets import grouped
from apex._distributed.collectives import require_process_group
from apex._mixed_precision import grad_scaler as edge
from apex._ops import scaling
from apex._ops.multi_tensor import Columns, Plan, Scalar
from apex._ops.multi_tensor.workspace import ensure_room
from apex._runtime.torch_private import versions
from apex.contrib.optimizers._sharded.bucket import Dtypes, StateBucket
from apex.contrib.optimizers._sharded.gradients import Gradients
from apex.contrib.optimizers._sharded.grid import Grid
from apex.contrib.optimizers._sharded.optimizer import ShardedOptimizer
from apex.contrib.optimizers._sharded.share_checkpoint import FORMAT, NAMES, check_fit, checked_metadata, layout_of
from apex.optimizers._base import Params
from apex.optimizers._checkpoint import read_groups
from apex.optimizers._options import Group

_BUCKET_ELEMENTS = 2**25  # decides the order of elements in a checkpoint, so it must not change


class AfterBackwardOptimizer(ShardedOptimizer):
    """Float32 masters and two moments, split over all ranks. A norm that is not finite sets `_overflow_buf`."""

    _rule: str  # its name in a checkpoint
    _step_supports_amp_scaling = True  # or else a GradScaler would skip the collective step on one rank alone

    def __init__(self, params: Params, defaults: Group, averages: bool) -> None:
        require_process_group(type(self).__name__)
        self._averages = averages
        self._global_scale: Scalar | None = None
        self._reduced_from: Any = None  # what the gradients were when they were last reduced
        super().__init__(params, defaults, Grid())
        self._shared["step"] = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._overflow_buf = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._L2_grad_norm = torch.zeros(1, dtype=torch.float32, device=self.device)

    def set_global_scale(self, global_scale: Scalar) -> None:
        """Give the factor that the loss was multiplied by."""
        self._global_scale = global_scale

    @property
    def global_scale(self) -> Scalar:
        """What `set_global_scale` was given, or else 1."""
        return 1.0 if self._global_scale is None else self._global_scale

    def set_last_step(self, last_step: bool) -> None:
        """Has nothing to set: a missing gradient always counts as zeros."""

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, for the same rank of a run with as many ranks."""
        # Parameters without a place get none by this, so weights that are loaded afterwards still count.
        unplaced = self._future_buckets()
        saved: Any = collections.OrderedDict(step=self._step.clone())
        for name, *shards in zip(NAMES, *self._shards, *map(_first_shards, unplaced)):
            saved[name] = torch.cat([self._step[:0].to(self.device, torch.float32), *shards])
        groups = [{**group, "params": list(range(len(group["params"])))} for group in self.param_groups]
        # As in a module's state dict, this is saved with it and adds no key.
        saved._metadata = {"format": FORMAT, "rank": (self._grid.shard, self._grid.size), "param_groups": groups}
        saved._metadata |= {"rule": self._rule, "layout": layout_of([*self._buckets, *unplaced])}
        return saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned on this rank. Load the model as well."""
        about = checked_metadata(state_dict, type(self).__name__, self._rule, (self._grid.shard, self._grid.size))
        groups = read_groups(about["param_groups"], self.param_groups, self.defaults) if about else []
        # A run that unfroze or added parameters on its way has other buckets than a new one would make.
        at = {place: p for p, place in self._places.items()}
        together = [[at[entry[:2]] for entry in bucket if entry[:2] in at] for bucket in about.get("layout", ())]
        check_fit(state_dict, about.get("layout"), [*self._buckets, *self._future_buckets(together)])
        self._init_trainable(together)
        sizes = [bucket.shard_size for bucket in self._buckets]
        self._step.fill_(int(state_dict["step"]))
        for name, *shards in zip(NAMES, *self._shards):
            for shard, values in zip(shards, state_dict[name].split(sizes)):
                shard.copy_(values)
        for own, group in zip(self.param_groups, groups):
            own.update({**group, "params": own["params"]})

    @property
    def _step(self) -> Tensor:
        return self._shared["step"]

    @_step.setter
    def _step(self, count: Tensor) -> None:
        self._shared["step"] = count

    @property
    def _shards(self) -> list[list[Tensor]]:
        """For each bucket: masters and moments."""
        return self._shared["shards"]

    def _set_up(self) -> dict[str, object]:
        return {"whether gradients are averaged": self._averages} | super()._set_up()

    def _placements(self, together: Sequence[list[Tensor]]) -> list[tuple[list[Tensor], Dtypes, float]]:
        """For these sets of parameters, and then for the other trainable ones."""
        taken = {p for params in together for p in params}
        others = grouped((p for p in self._trainable_unplaced() if p not in taken), lambda p: p.dtype)
        sets = filter(None, [*together, *others])
        return [(params, (torch.float32, params[0].dtype, params[0].dtype), _BUCKET_ELEMENTS) for params in sets]

    def _future_buckets(self, together: Sequence[list[Tensor]] = ()) -> list[StateBucket]:
        """Those that `_init_trainable` would add."""
        return [bucket for arguments in self._placements(together) for bucket in self._new_buckets(*arguments)]

    def _init_trainable(self, together: Sequence[list[Tensor]] = ()) -> None:
        for arguments in self._placements(together):
            self._place(*arguments)

    def _init_state(self, bucket: StateBucket) -> tuple[Gradients, list[Tensor]]:
        if self._step.device != bucket.device:  # the model has moved since construction
            self._step, self._overflow_buf = self._step.to(bucket.device), self._overflow_buf.to(bucket.device)
        return Gradients(bucket, self._averages, persists=False), _first_shards(bucket)

    def _grads(self) -> list[Tensor]:
        return [grad for p in self._places if p.requires_grad and (grad := p.grad) is not None]

    def _is_reduced(self) -> bool:
        if self._reduced_from is None:
            return False
        references, then = self._reduced_from
        grads = self._grads()
        return then == versions(grads) and all(reference() is grad for reference, grad in zip(references, grads))

    def _scale_left_by(self, grad_scaler: Any) -> Tensor | None:
        return edge.scale_left(grad_scaler, self) if _is_on(grad_scaler) else None

    def _on_device(self, value: Scalar) -> Scalar:
        if not isinstance(value, Tensor) or value.is_cpu:
            return float(value)
        return value.reshape(()).to(self.device, torch.float32)

    @torch.no_grad()
    def _reduce(self, factor: Tensor | None = None) -> None:
        """Reduce this rank's gradients times `factor`, and measure the result."""
        self._init_trainable()
        self._agree()
        assert_agreement("which parameters are trained", self._trained(), self._grid.everyone, self.device)
        for number, (bucket, gradients) in enumerate(zip(self._buckets, self._gradients)):
            gradients.clear()
            gradients.add_all([p.grad if p.requires_grad else None for p in bucket.params])
            self._send(number, factor)
        self._receive()
        pieces = [piece for gradients in self._gradients for piece in gradients.pieces]
        self._L2_grad_norm = scaling.norms(self._as_wholes([pieces]), flag=self._overflow_buf.zero_()).total.to(
            self.device
        )
        self._reduced_from = list(map(weakref.ref, self._grads())), versions(self._grads())

    @torch.no_grad()
    def _update(self, rule: Callable[[Group, Columns, Plan], None], grad_scaler: Any) -> None:
        """`rule` plans a group's update of (g, p, m, v, copy). The step count has advanced when the plan reaches it."""
        plan, skip = Plan(), self._overflow_buf
        found = {self.device: skip[0].float()} if _is_on(grad_scaler) else None
        plan.then(self._step.add_, 1 - skip)
        trainable = list(map(self._trainable_slots, self._buckets))
        new = [bucket.new_shard(bucket.wire_dtype) for bucket in self._buckets]
        rows: dict[int, list[Any]] = {}
        for bucket, gradients, shards, out, slots in zip(self._buckets, self._gradients, self._shards, new, trainable):
            pieces = list(zip(gradients.pieces, *map(bucket.pieces, (*shards, out))))
            for number, chosen in slots.items():
                rows.setdefault(number, []).extend(pieces[slot] for slot in chosen)
        for number, its_rows in rows.items():
            rule(self.param_groups[number], list(map(list, zip(*its_rows))), plan)
        ensure_room(self.device, [bucket.gather_bytes[1] for bucket in self._buckets])
        plan.run()
        for number, (out, slots) in enumerate(zip(new, trainable)):
            if slots:
                self._start_gather(number, out, [slot for chosen in slots.values() for slot in chosen], skip)
        self.param_sync()
        self._reduced_from = None
        if found is not None:
            edge.note_unscaled(grad_scaler, self, found)


def _is_on(grad_scaler: Any) -> bool:
    return grad_scaler is not None and grad_scaler.is_enabled()


def _first_shards(bucket: StateBucket) -> list[Tensor]:
    return [
        bucket.shard_of(bucket.params, torch.float32),
        bucket.new_shard(torch.float32),
        bucket.new_shard(torch.float32),
    ]
