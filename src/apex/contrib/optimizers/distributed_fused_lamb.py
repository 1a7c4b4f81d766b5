"""LAMB whose state is split over the ranks."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor

from apex._distributed.buckets import grouped
from apex._distributed.collectives import require_process_group
from apex._mixed_precision import grad_scaler as edge
from apex._ops import scaling
from apex._ops.clipping import clipped_factor
from apex._ops.multi_tensor import Plan, Scalar, TensorLists
from apex._ops.multi_tensor.workspace import ensure_room
from apex._ops.updates.lamb import lamb
from apex._ops.updates.moments import Moments
from apex._runtime import gate
from apex._runtime.torch_private import versions
from apex.contrib.optimizers._sharded.bucket import Dtypes, StateBucket
from apex.contrib.optimizers._sharded.gradients import Gradients
from apex.contrib.optimizers._sharded.grid import Grid
from apex.contrib.optimizers._sharded.optimizer import ShardedOptimizer
from apex.optimizers._base import Closure, Params
from apex.optimizers._checkpoint import read_groups

_NAMES = ("fp32_p", "fp32_m", "fp32_v")
_BUCKET_ELEMENTS = 2**25  # decides the order of elements in a checkpoint, so it must not change
_FORMAT = 1


class DistributedFusedLAMB(ShardedOptimizer):
    """`apex.optimizers.FusedLAMB` on the mean of the ranks' gradients, with each rank holding a share of the state.

        g ← g/S · min(1, max_grad_norm / (G/S + 1e-6)),   G = ‖the mean gradients‖,   S = the loss scale

    S is `global_scale` if that has been set, or else the GradScaler's, or else 1. If G is not finite, a step changes
    nothing. Without `clip_after_ar`, each rank clips its own gradients instead, before they are averaged. A rate
    assigned or written to `_lr` holds for all groups. Do not wrap the model for data parallelism. The options from
    `overlap_reductions` on, other than `clip_after_ar`, are hints without effect.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 0.0,
        adam_w_mode: bool = True,
        use_nvlamb: bool = False,
        step_supports_amp_scaling: bool = True,
        overlap_reductions: bool = True,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_chunks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        fused_norm: bool = False,
        e5m2_allgather: bool = False,
        verbose: bool = False,
        clip_after_ar: bool = True,
        full_ar: bool = False,
        set_param_views_to_flat_buffer: bool = False,
        skip_allgather: bool = False,
        fuse_scale: bool = False,
        param_order: Any = None,
        nccl_allgather_channels: int = 0,
    ) -> None:
        require_process_group("DistributedFusedLAMB")
        self._adam_w_mode, self._use_nvlamb, self._clip_after_ar = adam_w_mode, use_nvlamb, clip_after_ar
        self._step_supports_amp_scaling = step_supports_amp_scaling
        self._global_scale: Scalar | None = None
        self._is_accumulation_step = self._has_broadcast = False
        self._reduced_from: Any = None  # what the gradients were when they were last reduced
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        options = {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        super().__init__(params, {**defaults, **options}, Grid())
        self._shared["step"] = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._overflow_buf = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._L2_grad_norm = torch.zeros(1, dtype=torch.float32, device=self.device)
        with torch.inference_mode(False):
            self._lr: Any = torch.full((1,), float(lr), dtype=torch.float32, device=self.device)
        self._untouched_lr = self._lr, versions([self._lr]), self._lr.clone()

    def set_global_scale(self, global_scale: Scalar) -> None:
        """Give the factor that the loss was multiplied by."""
        self._global_scale = global_scale

    @property
    def global_scale(self) -> Scalar:
        """What `set_global_scale` was given, or else 1."""
        return 1.0 if self._global_scale is None else self._global_scale

    @property
    def L2_grad_norm(self) -> Tensor:
        """G, from the last `complete_reductions` or `step`. If each rank clips its own gradients, their norm."""
        return self._L2_grad_norm

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        """While true, `complete_reductions` communicates nothing."""
        self._is_accumulation_step = is_accumulation_step

    def set_last_step(self, last_step: bool) -> None:
        """Has nothing to set: a missing gradient always counts as zeros."""

    def complete_reductions(self) -> None:
        """Average the gradients that are in `.grad`, which keeps them, and measure G. `step` does it if need be."""
        if not self._is_accumulation_step:
            self._reduce(self.global_scale)

    @gate.never_compiled
    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        """Update, unless G is not finite, and tell `grad_scaler` which it was."""
        loss = self._begin_step(closure)
        has_scaler = grad_scaler is not None and grad_scaler.is_enabled()
        scale, needs_scale = self.global_scale, False
        if has_scaler and self._global_scale is None and (left := edge.scale_left(grad_scaler, self)) is not None:
            scale, needs_scale = left, not self._clip_after_ar
        if needs_scale or not self._is_reduced():
            self._reduce(scale)
        factor, limit = 1 / self._on_device(scale), self.defaults["max_grad_norm"]
        if limit and self._clip_after_ar:
            factor = clipped_factor(factor, self._L2_grad_norm, limit)
        found = {self.device: self._overflow_buf[0].float()}
        self._update(factor, self._overflow_buf)
        self._reduced_from = None
        if has_scaler:
            edge.note_unscaled(grad_scaler, self, found)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, for the same rank of a run with as many ranks."""
        # Parameters without a place get none by this, so weights that are loaded afterwards still count.
        unplaced = [bucket for arguments in self._placements() for bucket in self._new_buckets(*arguments)]
        saved: Any = collections.OrderedDict(step=self._step.clone())
        for name, *shards in zip(_NAMES, *self._shards, *map(_first_shards, unplaced)):
            saved[name] = torch.cat([self._step[:0].to(self.device, torch.float32), *shards])
        groups = [{**group, "params": list(range(len(group["params"])))} for group in self.param_groups]
        # As in a module's state dict, this is saved with it and adds no key.
        saved._metadata = {"format": _FORMAT, "rank": (self._grid.shard, self._grid.size), "param_groups": groups}
        saved._metadata["lr"] = self._assigned_rate()
        return saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned on this rank. Load the model as well."""
        about, here = getattr(state_dict, "_metadata", {}), (self._grid.shard, self._grid.size)
        if missing := [name for name in ("step", *_NAMES) if name not in state_dict]:
            raise ValueError(f"this is not a checkpoint of DistributedFusedLAMB: it lacks {missing}.")
        if about.get("format", _FORMAT) != _FORMAT:
            raise ValueError(f"the checkpoint has format {about['format']!r}, but only format {_FORMAT} can be read.")
        if tuple(about.get("rank", here)) != here:
            raise ValueError(
                "the checkpoint is of rank {} of {}, but this is rank {} of {}.".format(*about["rank"], *here)
            )
        groups = read_groups(about["param_groups"], self.param_groups, self.defaults) if about else []
        self._init_trainable()
        sizes = [bucket.shard_size for bucket in self._buckets]
        for name in _NAMES:
            if state_dict[name].shape != (sum(sizes),):
                raise ValueError(
                    f"{name} has shape {tuple(state_dict[name].shape)} in the checkpoint, but this rank holds "
                    f"{sum(sizes)} elements. It is of another model or number of ranks, or NVIDIA Apex wrote it."
                )
        self._step.fill_(int(state_dict["step"]))
        for name, *shards in zip(_NAMES, *self._shards):
            for shard, values in zip(shards, state_dict[name].split(sizes)):
                shard.copy_(values)
        for own, group in zip(self.param_groups, groups):
            own.update({**group, "params": own["params"]})
        if "lr" in about:
            self._restore_rate(about["lr"])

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

    def _lazy_init_stage1(self) -> None:
        """Broadcast again, once, for weights that only the first rank has loaded since construction."""
        if not (self._has_broadcast or self._buckets):
            self._broadcast_params()
        self._has_broadcast = True

    def _lazy_init_stage2(self) -> None:
        """Copy the masters from the model, once."""
        self._init_trainable()

    def _placements(self) -> list[tuple[list[Tensor], Dtypes, float]]:
        alike = grouped(self._trainable_unplaced(), lambda p: p.dtype)
        return [(params, (torch.float32, params[0].dtype, params[0].dtype), _BUCKET_ELEMENTS) for params in alike]

    def _init_trainable(self) -> None:
        for arguments in self._placements():
            self._place(*arguments)

    def _init_state(self, bucket: StateBucket) -> tuple[Gradients, list[Tensor]]:
        if self._step.device != bucket.device:  # the model has moved since construction
            self._step, self._overflow_buf = self._step.to(bucket.device), self._overflow_buf.to(bucket.device)
        return Gradients(bucket, averages=True, persists=False), _first_shards(bucket)

    def _grads(self) -> list[Tensor]:
        return [grad for p in self._places if p.requires_grad and (grad := p.grad) is not None]

    def _is_reduced(self) -> bool:
        if self._reduced_from is None:
            return False
        references, then = self._reduced_from
        grads = self._grads()
        return then == versions(grads) and all(reference() is grad for reference, grad in zip(references, grads))

    def _on_device(self, value: Scalar) -> Scalar:
        if not isinstance(value, Tensor) or value.is_cpu:
            return float(value)
        return value.reshape(()).to(self.device, torch.float32)

    @torch.no_grad()
    def _reduce(self, scale: Scalar) -> None:
        self._init_trainable()
        self._agree()
        own_norm = factor = None
        if (limit := self.defaults["max_grad_norm"]) and not self._clip_after_ar:
            own_norm = norm = scaling.norms(TensorLists([self._grads()])).total.to(self.device)
            # An infinite norm must reach the other ranks, so it may not turn finite gradients into zeros.
            factor = ((self._on_device(scale) * limit / (norm + 1e-6)).clamp(max=1.0) + (norm - norm))[0]
        for number, (bucket, gradients) in enumerate(zip(self._buckets, self._gradients)):
            gradients.clear()
            gradients.add_all([p.grad if p.requires_grad else None for p in bucket.params])
            self._send(number, factor)
        self._receive()
        pieces = [piece for gradients in self._gradients for piece in gradients.pieces]
        norm = scaling.norms(self._as_wholes([pieces]), flag=self._overflow_buf.zero_()).total.to(self.device)
        self._L2_grad_norm = norm if own_norm is None else own_norm
        self._reduced_from = list(map(weakref.ref, self._grads())), versions(self._grads())

    def _rate_of(self, group: dict[str, Any]) -> Scalar:
        untouched, version, value = self._untouched_lr
        if self._lr is not untouched or versions([untouched]) != version:
            return self._lr
        return torch.where(untouched == value, group["lr"], untouched)  # a write through `.data` is not counted

    def _assigned_rate(self) -> float | None:
        """What the caller has put into `_lr`, if anything."""
        untouched, version, value = self._untouched_lr
        is_assigned = self._lr is not untouched or versions([untouched]) != version or bool(untouched != value)
        return float(self._lr) if is_assigned else None

    def _restore_rate(self, rate: float | None) -> None:
        own, _, value = self._untouched_lr
        if rate is None:
            self._lr = own.copy_(value)
            self._untouched_lr = own, versions([own]), value
        elif self._assigned_rate() != rate:
            self._lr = own.fill_(rate)

    @torch.no_grad()
    def _update(self, factor: Scalar, skip: Tensor) -> None:
        plan = Plan()
        plan.then(self._step.add_, 1 - skip)
        trainable = list(map(self._trainable_slots, self._buckets))
        new = [bucket.new_shard(bucket.wire_dtype) for bucket in self._buckets]
        rows: dict[int, list[Any]] = {}
        for bucket, gradients, shards, out, slots in zip(self._buckets, self._gradients, self._shards, new, trainable):
            pieces = list(zip(gradients.pieces, *map(bucket.pieces, (*shards, out))))
            for number, chosen in slots.items():
                rows.setdefault(number, []).extend(pieces[slot] for slot in chosen)
        for number, its_rows in rows.items():
            group = self.param_groups[number]
            moments = Moments.of(group["betas"], self._step, group["bias_correction"], group["grad_averaging"])
            options = (self._rate_of(group), group["eps"], group["weight_decay"], self._adam_w_mode, self._use_nvlamb)
            lamb(self._as_wholes(list(map(list, zip(*its_rows)))), moments, *options, 0.0, 0.0, factor, skip, plan=plan)
        ensure_room(self.device, [bucket.gather_bytes[1] for bucket in self._buckets])
        plan.run()
        for number, (out, slots) in enumerate(zip(new, trainable)):
            if slots:
                self._start_gather(number, out, [slot for chosen in slots.values() for slot in chosen], skip)
        self.param_sync()


def _first_shards(bucket: StateBucket) -> list[Tensor]:
    return [
        bucket.shard_of(bucket.params, torch.float32),
        bucket.new_shard(torch.float32),
        bucket.new_shard(torch.float32),
    ]
