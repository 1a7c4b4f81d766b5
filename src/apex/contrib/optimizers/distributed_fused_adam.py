"""Adam whose state is split over the ranks."""

import functools
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex._distributed.buckets import FlatLayout, grouped
from apex._distributed.collectives import require_process_group
from apex._ops import scaling
from apex._ops.multi_tensor import TensorLists
from apex._ops.multi_tensor.workspace import ensure_room
from apex._ops.updates.adam import adam
from apex._ops.updates.moments import Moments
from apex._runtime import gate
from apex._runtime.upload import is_capturing
from apex.contrib.optimizers._sharded import adam_checkpoint, coalescing, gathering, on_first_use
from apex.contrib.optimizers._sharded import bucket as buckets
from apex.contrib.optimizers._sharded.adam_state import NAMES, AdamState, check_storage, checked_dtypes
from apex.contrib.optimizers._sharded.gradients import Gradients
from apex.contrib.optimizers._sharded.grid import Grid
from apex.contrib.optimizers._sharded.unscaling import UnscalingOptimizer
from apex.contrib.optimizers.distributed_fused_adam_v2 import DistributedFusedAdamV2
from apex.optimizers._base import Closure, Params
from apex.optimizers._checkpoint import read_groups
from apex.optimizers._graphs import HeldByGraph, on_device
from apex.optimizers._lost_updates import LostUpdates
from apex.optimizers._options import check_options

_disable_pre_forward_hook = on_first_use.without_waiting
_coalescing_manager, _coalescing_manager_append_work = coalescing.coalescing_manager, coalescing.append_work


def _multi_tensor_copy(
    buffers_in: Sequence[Tensor], buffers_out: Sequence[Tensor], dummy_overflow_buf: Tensor | None = None
) -> None:
    """Copy each tensor into its partner, converting the dtype."""
    if all(tensor.is_floating_point() and tensor.itemsize > 1 for tensor in (*buffers_in, *buffers_out)):
        scaling.scale(buffers_in, buffers_out, 1.0)
        return
    for source, target in list(zip(buffers_in, buffers_out, strict=True)):
        target.detach().copy_(source.detach().view(target.shape))


class _OrOf2020:
    """In 2020 the name stood for V2, and scripts of that year give it V2's keywords."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        unknown = kwargs.keys() - inspect.signature(DistributedFusedAdam.__init__).parameters
        if cls is DistributedFusedAdam and unknown & inspect.signature(DistributedFusedAdamV2).parameters.keys():
            return DistributedFusedAdamV2(*args, **kwargs)
        return super().__new__(cls)


class DistributedFusedAdam(UnscalingOptimizer, _OrOf2020):
    """`apex.optimizers.FusedAdam` on the mean of the ranks' gradients, with each rank holding a share of the state.

    It reduces gradients itself, so do not wrap the model for data parallelism. Backward leaves `.grad` None: use
    `clip_grad_norm`, `grad_norm` and this `zero_grad`. A trainable parameter without a gradient is stepped with zeros.

    `dtype` stores the moments and masters, gradients are summed in `grad_sync_dtype`, and new weights are rounded to
    `param_sync_dtype`. State is split over `distributed_process_group` and repeated over `redundant_process_group`.
    `store_params=False` keeps no masters, `store_param_remainders` only the low halves of bfloat16 weights' masters,
    and `with_scaled_states` a factor for each 16-bit tensor. `overlap_grad_sync` communicates during backward, and
    `overlap_param_sync` during the next forward. `capturable` never makes the host wait. `nccl_ub` has no effect.

    A keyword that only `DistributedFusedAdamV2` has, such as `max_grad_norm`, gives one of those instead.
    """

    ParameterFragment, StateBucket = buckets.ParameterFragment, buckets.StateBucket
    ParameterBucket = gathering.ParameterBucket

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = "cuda",
        process_group: Any = None,
        distributed_process_group: Any = None,
        redundant_process_group: Any = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
    ) -> None:
        check_options({"amsgrad": amsgrad})
        dtypes = checked_dtypes((dtype, grad_sync_dtype or dtype, param_sync_dtype or dtype))
        if not bucket_cap_mb > 0:
            raise ValueError(f"bucket_cap_mb is {bucket_cap_mb}, but it must be above 0.")
        check_storage(dtypes, store_params, store_param_remainders, with_scaled_states)
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype = dtypes
        self.store_params, self.store_param_remainders = store_params, store_param_remainders
        self.with_scaled_states = with_scaled_states
        self.bucket_cap_mb, self.pipeline_size = bucket_cap_mb, pipeline_size
        self.adam_w_mode, self.amsgrad, self.nccl_ub, self.capturable = adam_w_mode, amsgrad, nccl_ub, capturable
        self.average_grad_sync, self.overlap_grad_sync = average_grad_sync, overlap_grad_sync
        self.contiguous_param_buffer, self.contiguous_grad_buffer = contiguous_param_buffer, contiguous_grad_buffer
        self.overlap_param_sync = overlap_param_sync
        require_process_group("DistributedFusedAdam")
        grid = Grid(process_group, distributed_process_group, redundant_process_group)
        self.process_group, self.process_group_size = grid.everyone, grid.size
        self.process_group_root = dist.get_global_rank(grid.everyone, 0)
        self.distributed_process_group, self.redundant_process_group = grid.shards, grid.replicas
        self.distributed_size, self.distributed_rank = grid.shard_count, grid.shard
        self.redundant_size = grid.replica_count
        self._param_buffers: dict[Any, Tensor] = {}
        self._graph = HeldByGraph()
        fix = "Pass store_params=True with dtype=torch.float32 or, for bfloat16, store_param_remainders=True."
        self._lost_updates = LostUpdates(type(self).__name__, fix)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, {**defaults, "weight_decay": weight_decay}, grid)
        if isinstance(device, (str, torch.device)) and torch.device(device).type not in ("cuda", self.device.type):
            raise ValueError(f"device is {device}, but the state lives with the parameters, on {self.device}.")
        self._shared["step"] = 0
        self._place_scalars()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective after construction, since it broadcasts."""
        super().add_param_group(param_group)
        if self._is_built:
            self._place_scalars()

    def parameter(self, *args: Any) -> Tensor:
        """One parameter, by its group and its index there, or by a `ParameterFragment`."""
        if len(args) == 1 and isinstance(args[0], self.ParameterFragment):
            args = args[0].param_group_id, args[0].param_id
        if len(args) != 2 or not all(isinstance(index, int) for index in args):
            raise TypeError(f"parameter takes two integers or a ParameterFragment, not {args!r}.")
        return self.param_groups[args[0]]["params"][args[1]]

    def init_params(
        self,
        params: Tensor | Iterable[Tensor] | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Make the state of these parameters now, in this order, which must be the same on all ranks."""
        self._init(params, (dtype, grad_sync_dtype, param_sync_dtype), self.bucket_cap_mb)

    def init_params_bucket(
        self,
        params: Tensor | Iterable[Tensor],
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """`init_params`, into one bucket for each dtype of theirs."""
        self._init(params, (dtype, grad_sync_dtype, param_sync_dtype), float("inf"))

    @torch.no_grad()
    def init_param_buffer(self) -> None:
        """Make all state, and move the parameters into one flat tensor for each dtype."""
        self.param_sync()
        self.contiguous_param_buffer = True
        self.init_params()
        for params in grouped(self._places, lambda p: p.dtype):
            layout = FlatLayout(params)
            flat = self._param_buffers[params[0].dtype] = params[0].new_zeros(layout.size)
            for p, view in zip(params, layout.views(flat)):
                p.data = view.copy_(p)

    @gate.never_compiled
    def step(self, closure: Closure = None, *, grad_scaler: Any = None) -> Any:
        """Reduce what is outstanding, and update. With `grad_scaler`, an overflow on any rank skips the step on all."""
        loss = self._begin_step(closure)
        self.grad_sync()
        if self.contiguous_param_buffer and not self._param_buffers:
            self.init_param_buffer()
        inverse_scale, skip, _ = self._context(grad_scaler)
        factor, is_skipped = self._factor_after(inverse_scale), False
        if not self.capturable:
            is_skipped, skip = skip is not None and bool(skip.item()), None
        if not is_skipped:
            self._place_scalars()
            self._update(factor, skip)
        self._grad_scale, self._found_by_scaler = factor, None
        return loss

    def state_dict(self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None) -> dict[str, Any]:
        """The whole state on the CPU, the same on every rank. Collective. Format 1 is answered with format 2."""
        if state_dict_format not in (None, 1, adam_checkpoint.FORMAT):
            raise ValueError(f"state_dict_format is {state_dict_format!r}, but it must be 1, 2 or None.")
        self.param_sync()
        found = {
            p: s for bucket, state in zip(self._buckets, self._states) for p, s in zip(bucket.params, state.saved())
        }
        step = self._shared["step"]
        states: dict[Any, Any] = {"step": step.to("cpu", copy=True) if isinstance(step, Tensor) else step}
        groups = []
        for group in self.param_groups:
            keys = list(range(len(states) - 1, len(states) - 1 + len(group["params"])))
            states.update((key, found.get(p) or self._fresh_state(p)) for key, p in zip(keys, group["params"]))
            copied = {name: value.clone() for name, value in group.items() if isinstance(value, Tensor)}
            groups.append({**group, **copied, "params": keys})
        return {"state": states, "param_groups": groups, "format": adam_checkpoint.FORMAT}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a `state_dict` of any number of ranks and any storage options. Load the model as well."""
        adam_checkpoint.check_format(state_dict)
        groups = read_groups(state_dict["param_groups"], self.param_groups, self.defaults)
        states = adam_checkpoint.states_by_parameter(state_dict, self.param_groups)
        step = int(state_dict["state"]["step"])
        self.param_sync()
        self.init_params([p for p in reversed(self._unplaced) if p.requires_grad or states[p]["exp_avg_sq"].any()])
        for bucket, state in zip(self._buckets, self._states):
            state.load([states[p] for p in bucket.params])
        self._place_scalars()
        self._lost_updates.note_step(None)
        for own, group in zip(self.param_groups, groups):
            if self.capturable:
                group["lr"] = own["lr"].fill_(group["lr"])
            own.update({**group, "params": own["params"]})
        before = self._shared["step"]
        self._shared["step"] = before.fill_(step) if isinstance(before, Tensor) else step

    @property
    def _shared(self) -> dict[Any, Any]:
        """Callers read these keys from `state` itself."""
        return self.state

    @property
    def _states(self) -> list[AdamState]:
        return self._shared["shards"]

    def _try_start_bucket_param_sync(self, params: Iterable[Tensor] | None = None) -> None:
        """`step` has started every gather, so this has nothing left to do."""

    def _init_param_state(self, param: Tensor, param_group_id: int, param_id: int, **dtypes: Any) -> None:
        """Ranks may meet their parameters in different orders, so the first that is needed brings all the others."""
        if not any(dtypes.values()):
            self._init_trainable()
        DistributedFusedAdam.init_params(self, param, **dtypes)

    def _init_trainable(self) -> None:
        if params := self._trainable_unplaced():
            self.init_params(params)

    def _init(self, params: Tensor | Iterable[Tensor] | None, dtypes: Sequence[Any], megabytes: float) -> None:
        if params is None:
            params = reversed(self._unplaced)
        if params := [params] if isinstance(params, Tensor) else list(params):
            usual = (self.dtype, self.grad_sync_dtype, self.param_sync_dtype)
            chosen = checked_dtypes([own or default for own, default in zip(dtypes, usual)])
            self._place(params, chosen, megabytes * 2**20 / chosen[1].itemsize)

    def _init_state(self, bucket: buckets.StateBucket) -> tuple[Gradients, AdamState]:
        gradients = Gradients(bucket, self.average_grad_sync, self.contiguous_grad_buffer)
        return gradients, AdamState(bucket, self.store_params, self.store_param_remainders, self.with_scaled_states)

    def _fresh_state(self, param: Tensor) -> dict[str, Tensor]:
        master = param.detach().to("cpu", torch.float32 if self.with_scaled_states else self.dtype, copy=True)
        return dict(zip(NAMES, (master, torch.zeros_like(master), torch.zeros_like(master))))

    def _place_scalars(self) -> None:
        if self.capturable:
            self._graph.restore([self._shared, *self.param_groups])
            on_device(self._shared, "step", self.device)
            for group in self.param_groups:
                on_device(group, "lr", self.device)
            if is_capturing(self.device):
                self._graph.note_capture([self._shared, *self.param_groups])

    @torch.no_grad()
    def _update(self, factor: Tensor, skip: Tensor | None) -> None:
        """Each bucket's weights leave while the next is updated, those of the first layers first."""
        overlaps = self.overlap_param_sync and not self.capturable and self.distributed_size > 1
        # Holding all buckets' buffers from the start would cost another model, so only the room is made sure of.
        travelling = sorted((bucket.gather_bytes for bucket in self._buckets), key=sum, reverse=True)
        at_once = travelling if overlaps else travelling[: self.pipeline_size + 1]
        working = max((state.update_bytes() for state in self._states), key=sum, default=[])
        samples: list[Any] | None = [] if not is_capturing(self.device) and self._lost_updates.is_due() else None
        ensure_room(self.device, itertools.chain(*at_once, working))
        self._shared["step"] += 1 if skip is None else skip == 0
        for number in sorted(range(len(self._buckets)), key=self._turn_in_forward):
            if slots := self._trainable_slots(self._buckets[number]):
                rule = functools.partial(self._apply_rule, factor=factor, skip=skip, samples=samples)
                new = self._states[number].update(self._gradients[number].pieces, slots, rule, skip)
                self._start_gather(number, new, [slot for group in slots.values() for slot in group], skip)
                if not overlaps:
                    on_first_use.land(list(self._params_buckets.values())[: -self.pipeline_size])
        self._lost_updates.note_step(samples[0] if samples else None)
        if overlaps:
            on_first_use.land_on_first_use(list(self._params_buckets.values()))
        else:
            self.param_sync()

    def _turn_in_forward(self, number: int) -> tuple[float, int]:
        return -max(self._schedule.place_of(self._numbers[p]) for p in self._buckets[number].params), -number

    def _apply_rule(
        self, number: int, lists: TensorLists, factor: Tensor, skip: Tensor | None, samples: list[Any] | None
    ) -> None:
        """If `samples` is an empty list, it gets one of weights that may lose this update."""
        group, kept = self.param_groups[number], [torch.bfloat16] * self.store_param_remainders
        if samples == [] and (sample := self._lost_updates.sample([(lists, group["lr"])], kept, skip)):
            samples.append(sample)
        moments = Moments.of(group["betas"], self._shared["step"], group["bias_correction"])
        options = (group["lr"], group["eps"], group["weight_decay"], self.adam_w_mode)
        adam(lists, moments, *options, factor, skip, stores_gradients=False)
