"""What all fused optimizers share: the course of a step, and of saving and loading."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import grad_scaler as edge
from apex._mixed_precision.checkpoints import MASTER, MASTERS, SKIP, without
from apex._mixed_precision.context import PLAIN, StepContext
from apex._mixed_precision.masters import Masters
from apex._mixed_precision.step import evaluated
from apex._ops import scaling
from apex._ops.multi_tensor import Plan
from apex._runtime import gate
from apex._runtime.torch_private import is_profiled, is_step_observed
from apex._runtime.upload import is_capturing
from apex.optimizers import _checkpoint
from apex.optimizers._batches import Batch, Rows
from apex.optimizers._clipping import Clipping
from apex.optimizers._graphs import HeldByGraph, on_device, refill
from apex.optimizers._interface_2019 import Given
from apex.optimizers._lost_updates import LostUpdates
from apex.optimizers._options import Group, check_options
from apex.optimizers._step import Step, UpdateRule
from apex.optimizers._storage import Storage, chosen_storage
from apex.optimizers._storage.dithered import add_noise
from apex.optimizers._tensor_parallel import splits_of

Closure = Callable[[], Any] | None
Params = Iterable[Any]


class Caches:
    """What an optimizer remembers besides its groups and its state. No result depends on it."""

    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self.lost_updates = LostUpdates(type(optimizer).__name__, optimizer._keeps_small_updates)
        self.tables: dict[Any, Any] = {}
        self.sharings: dict[Any, Any] = {}  # of Muon. They are made collectively, so loading leaves them


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its state and writes `_update`. It may have a `_storage` and a `clip_limit`."""

    capturable = False  # whether each group's lr and step live on the device
    set_grad_none = True
    # The option `clip_grad_norm`. Trainers take an attribute of that name for a sharded optimizer's method.
    clip_limit: float | None = None
    grad_norm: Tensor | None = None  # of the last step's unscaled gradients, before they were clipped
    tensor_group: Any = None  # over which parameters with Megatron's tags are split, if not `apex.transformer`'s
    _state_names: tuple[str, ...] = ()
    _kept_options: tuple[str, ...] = ()  # a group keeps these if a checkpoint lacks them
    _may_maximize = False
    _has_wide_moments = False  # whether they are float32 even for plain 16-bit weights
    _keeps_small_updates = "Give it master weights, with amp's O2 or apex.fp16_utils.FP16_Optimizer."

    def __init__(self, params: Params, defaults: Group) -> None:
        check_options(defaults, self._may_maximize)
        super().__init__(params, defaults)

    def step(self, closure: Closure = None, *, context: StepContext = PLAIN) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        return self._step(closure, context)

    @gate.never_compiled
    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop the gradients, or zero them in place. `set_to_none` overrides the optimizer's `set_grad_none`."""
        if self.set_grad_none if set_to_none is None else set_to_none:
            if is_profiled():  # which the base class's range is for. It costs as much as 100 tensors
                return super().zero_grad(True)
            for group in self.param_groups:
                for p in group["params"]:
                    p.grad = None
            return
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        if any(type(grad) is not Tensor or grad.requires_grad or grad.is_sparse for grad in grads):
            super().zero_grad(False)  # one by one
        elif grads:
            torch._foreach_zero_(grads)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, after checking its options."""
        if isinstance(param_group, dict):
            check_options(param_group, self._may_maximize)
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
        except ValueError:
            self.param_groups.pop()
            raise
        if self.capturable and isinstance(lr := param_group["lr"], Tensor) and lr is self.defaults["lr"]:
            param_group["lr"] = lr.detach().float().reshape(()).clone()  # each group has its own
        self._place_scalars()

    def state_dict(self) -> dict[str, Any]:
        """The groups and the state, with 8-bit moments decoded to bfloat16."""
        with self.register_state_dict_post_hook(lambda _, saved: self._finish_saving(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of ours, of NVIDIA Apex's or of the matching class in torch.optim."""
        states: dict[Tensor, dict[str, Any]] = {}
        before = self.param_groups, self.state
        # The base class would round the state to each parameter's dtype, so it is shown the groups alone.
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: _checkpoint.read(self, saved, states)),
            self.register_load_state_dict_post_hook(lambda _: self._install(states, *before), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """The options too, which the base class would drop; but no hooks, nor methods that others patched in."""
        own = without(vars(self), "_caches", "_held_by_graph", "_watched_masters")
        state = {k: v for k, v in own.items() if not k.startswith("_optimizer_") and not inspect.isroutine(v)}
        return {**state, "_masters": self._own_masters()} if self._storage.weights.key == MASTER else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In pickles of format 1, the masters are not in the state. They get there with the next step."""
        super().__setstate__(without(state, "_masters", "_device_rates", "_noise_starts", "_owners"))
        if (masters := state.get("_masters")) is not None:
            masters.distrusts_masters = True
            self._watched_masters, params = masters, {p for group in self.param_groups for p in group["params"]}
            for p, master in zip(masters.models, masters.masters):
                if p in params and MASTER not in self.state.get(p, ()):
                    self._early_masters[p] = master

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """The base class's wrapper of `step` takes as long as 30 tensors do, so it runs only when it has work."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not (torch.compiler.is_compiling() or is_step_observed(self)):
                return func(self, *args, **kwargs)
            if isinstance(kwargs.get("context"), StepContext):  # out of the reach of hooks that replace the arguments
                told = functools.partial(func, context=kwargs.pop("context"))
                return torch.optim.Optimizer.profile_hook_step(told)(self, *args, **kwargs)
            return observed(self, *args, **kwargs)

        return step

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """A flag for subclasses that call `amp_C` themselves."""
        return torch.zeros(1, dtype=torch.int32, device=self._device_of(self.param_groups[0]))

    @functools.cached_property
    def _caches(self) -> Caches:
        return Caches(self)

    @functools.cached_property
    def _watched_masters(self) -> Masters:
        return Masters(distrusts_masters=True)

    @functools.cached_property
    def _early_masters(self) -> dict[Tensor, Tensor]:
        """Masters or remainders from before their first step. Others take any state for the whole of it."""
        return {}

    @functools.cached_property
    def _held_by_graph(self) -> HeldByGraph:
        return HeldByGraph()

    # What a subclass may override.

    @property
    def _storage(self) -> Storage:
        return chosen_storage(self, self._has_wide_moments)

    def _update(self, step: Step) -> None:
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        """Of the one that has just been added."""
        self._storage.weights.check({p.dtype for p in group["params"] if p.requires_grad})

    def _labels(self, rows: Rows) -> Sequence[Hashable] | None:
        return None

    def _names_in(self, group: Group) -> Sequence[str | None]:
        """The state that the rule takes, with None for what this group does without."""
        return self._state_names

    def _read_group(self, group: Group, states: dict[Tensor, dict[str, Any]]) -> None:
        """Check and adapt a group that is about to be loaded. torch.optim counts steps in the state, not here."""
        if "betas" in group and (counts := [state["step"] for state in states.values() if "step" in state]):
            group.setdefault("step", max(counts))

    # The course of a step.

    @gate.never_compiled
    def _step(
        self,
        closure: Closure,
        context: StepContext,
        grad_scaler: Any = None,
        given: Given | None = None,
        rule: UpdateRule | None = None,
    ) -> Any:
        """All is checked and allocated before the plan runs, so a step that raises has changed nothing."""
        loss, groups, rule = None if closure is None else evaluated(closure), self.param_groups, rule or self
        all_rows = list(map(Rows, range(len(groups)), groups, *(given or ())))
        context, clipping = self._completed(context, grad_scaler, all_rows)
        skip = context.overflow
        if skip is not None and gate.is_free_to_read(skip):
            if skip.item():
                return loss
            skip = None
        storage = self._storage
        has_own_masters = storage.weights.key == MASTER
        if has_own_masters:
            self._own_masters().settle()
        batches, writes_model = self._batches_of(all_rows, storage, context.masters, rule)
        if self.capturable or self._held_by_graph.is_captured:
            self._place_scalars()
        step = Step(batches, Plan(), context.inverse_scale, skip, clipping, storage)
        is_captured = bool(groups) and is_capturing(self._device_of(groups[0]))
        if is_captured and any(rows.unstored for rows in all_rows):
            raise RuntimeError(
                "each replay of this CUDA graph would reset the state. Take a step before capturing one."
            )
        step.plan.then(self._store_state, all_rows)
        rule._update(step)
        if context.masters is not None and writes_model:
            step.plan.then(context.masters.note_copied)
        elif context.masters is not None:
            context.masters.copy_to_model(step.plan)
        watch, sample = self._caches.lost_updates, None
        if not is_captured and watch.is_due():
            sample = watch.sample([(batch.lists, batch.group["lr"]) for batch in batches], storage.weights.dtypes, skip)
        step.plan.run()
        watch.note_step(sample)
        if is_captured:
            self._held_by_graph.note_capture(groups)
        if has_own_masters:
            (self._own_masters() if any(rows.unstored for rows in all_rows) else self._watched_masters).note_copied()
        return loss

    def _completed(
        self, context: StepContext, grad_scaler: Any, all_rows: list[Rows]
    ) -> tuple[StepContext, Clipping | None]:
        """With what a GradScaler has handed over, and with clipping."""
        if self.clip_limit is None:
            return edge.completed(context, self, grad_scaler, lambda: self._overflow_in(all_rows)), None
        grads, device = [grad for rows in all_rows for grad in rows.grads], self._device_of(self.param_groups[0])
        clipping = Clipping(grads, device, splits_of(all_rows, context.masters, self.tensor_group))
        context = clipping.applied(
            edge.completed(context, self, grad_scaler, lambda: clipping.overflow), self.clip_limit
        )
        held = self.grad_norm if self._held_by_graph.is_captured else None
        self.grad_norm = clipping.norm if held is None else held.copy_(clipping.norm)
        return context, clipping

    def _overflow_in(self, all_rows: list[Rows]) -> Tensor:
        flag = torch.zeros(1, dtype=torch.int32, device=self._device_of(self.param_groups[0]))
        scaling.flag_nonfinite([grad for rows in all_rows for grad in rows.grads], flag)
        return flag[0].float()

    def _batches_of(
        self, all_rows: list[Rows], storage: Storage, masters: Masters | None, rule: UpdateRule
    ) -> tuple[list[Batch], bool]:
        """Also whether the rule rounds `masters` into the model as it goes. It can write only one copy."""
        for rows in all_rows:
            check_options(rows.group, self._may_maximize)
            storage.find_moments(rows, self.state, self._names_in(rows.group))
            if storage.weights.key is not None:
                storage.arrange(rows, self._early_masters)
        writes_model = all(rows.copies is None for rows in all_rows)
        if masters is not None and masters.models and writes_model:
            for rows in all_rows:
                rows.copies = masters.models_of(rows.params)
        batches = [batch for rows in all_rows for batch in rows.batches(rule._labels(rows))]
        for batch in batches if storage.weights.dtypes else ():
            storage.weights.check(batch.lists.dtypes(1))
        return batches, writes_model

    def _store_state(self, all_rows: list[Rows]) -> None:
        for rows in all_rows:
            for name in (MASTERS, SKIP):  # loaded, but no amp.initialize has come to claim them
                rows.group.pop(name, None)
            for p, made in rows.unstored.items():
                self.state.setdefault(p, {}).update(made)
                self._early_masters.pop(p, None)

    def _count_step(self, step: Step) -> list[Any]:
        """For a rule that counts steps: each group's count. Stochastic rounding takes its noise from it."""
        dithered, counts = step.storage.dithered, []
        for group in self.param_groups:
            counts.append(step.advanced(group.get("step", 0), group.get("bias_correction", False) or bool(dithered)))
            step.plan.then(group.__setitem__, "step", counts[-1])
        if dithered:
            add_noise(step.batches, dithered, [counts[batch.number] for batch in step.batches], self._caches.tables)
        return counts

    # Groups, masters and checkpoints.

    def _device_of(self, group: Group) -> torch.device:
        """That of the group's parameters or, if it has none, of any."""
        params = group["params"] or next((other["params"] for other in self.param_groups if other["params"]), None)
        return (params or [torch.empty(0)])[0].device

    def _place_scalars(self) -> None:
        self._held_by_graph.restore(self.param_groups)
        for group in self.param_groups if self.capturable else ():
            on_device(group, "lr", device := self._device_of(group))
            on_device(group, "step", device)

    def _own_masters(self) -> Masters:
        early = self._early_masters if self._storage.weights.key == MASTER else {}
        models, masters = list(early), list(early.values())
        for p, entry in self.state.items():
            if isinstance(entry, dict) and MASTER in entry:
                models.append(p)
                masters.append(entry[MASTER])
        self._watched_masters.track(models, masters)
        return self._watched_masters

    def _shown_masters(self) -> dict[Tensor, Tensor]:
        """For callers, by parameter. What they write into these counts."""
        (masters := self._own_masters()).follow_model()
        return {p: master.data for p, master in zip(masters.models, masters.masters)}

    def _finish_saving(self, saved: dict[str, Any]) -> None:
        for group, own in zip(saved["param_groups"], self.param_groups) if self._early_masters else ():
            for key, p in zip(group["params"], own["params"]):
                if p in self._early_masters:
                    extra = {self._storage.weights.key: self._early_masters[p]}
                    saved["state"][key] = {**saved["state"].get(key, {}), **extra}
        _checkpoint.finish_saving(saved, self._storage, self._own_masters(), self.capturable)

    def _install(self, states: dict[Tensor, dict[str, Any]], old_groups: list[Group], old_states: Any) -> None:
        self._place_scalars()
        if self.capturable or self._held_by_graph.is_captured:
            initial = self._storage.new if self._held_by_graph.is_captured else None
            refill(old_groups, self.param_groups, old_states, states, initial)
        self.state.update(states)
        for p in states.keys() & self._early_masters.keys():  # a checkpoint without masters leaves the weights exact
            if self._storage.weights.key in states[p]:
                del self._early_masters[p]
        self._caches.tables.clear()
        self._caches.lost_updates.note_step(None)
        self._own_masters().note_loaded()
